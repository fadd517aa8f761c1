#include "runtime/executor/executor.h"

#include <ATen/ops/stack.h>
#include <dlfcn.h>

#include <thread>

#include "runtime/executor/function.h"
#include "runtime/memory/arena.h"
#include "support/errors.h"
#include "support/models.h"
#include "support/ranks.h"
#include "train/layers/rewrite.h"
#include "train/loss/metric_accumulator.h"
#include "train/trainer/step.h"

namespace abreast::engine::testing {
namespace {

constexpr int64_t kBatch = 37;

// What a user's own module becomes: a function that the engine knows nothing about. It has two
// outputs, a parameter that it never uses, and a branch that depends on the data.
std::vector<ValueId> add_opaque(Graph& graph, ValueId input) {
  const auto body = [](const Tensors& x, const Tensors& w) {
    const at::Tensor mixed = x[0].mm(w[0]).sin();
    return Tensors{mixed.where(mixed.gt(0), mixed.square()), x[0].cumsum(1)};
  };
  const Initializer start{Initializer::Distribution::normal, 0, 0.3};
  const int64_t width = graph.values[input].back();
  Node node{.layers = {"opaque"}, .operation = std::make_shared<Function>(body), .inputs = {input}};
  for (const char* name : {"opaque/used", "opaque/unused"}) {
    node.parameters.push_back(
        graph.add_parameter({.name = name, .shape = {width, 5}, .initializer = start}));
  }
  return graph.add_node(node, {{5}, {width}});
}

// Every built-in layer, a shared one, a skip connection and an opaque node. Two batch
// normalisations are side by side, and one is fused with its residual. With
// `extra_ends` it has a second input, read late, and a second output, made early.
Graph everything(bool extra_ends = true) {
  Graph g;
  const ValueId first = g.add_input({4, 3});
  ValueId x = layer(g, "scale", "Rescaling", R"("scale": [1, 2, 3])", {first});
  x = layer(g, "gru", "GRU", R"("units": 13, "return_sequences": true, "dropout": 0.2)", {x});
  x = layer(g, "gru_1", "GRU", R"("units": 7, "return_sequences": true)", {x});
  const ValueId early = x = layer(g, "norm", "BatchNormalization", "", {x});
  x = layer(g, "reshape", "Reshape", R"("target_shape": [2, -1])", {x});
  x = layer(g, "flatten", "Flatten", "", {layer(g, "drop", "Dropout", R"("rate": 0.3)", {x})});
  const std::string shared = R"("units": 28, "activation": "tanh")";
  const ValueId twice = layer(g, "tied", "Dense", shared, {layer(g, "tied", "Dense", shared, {x})});
  const ValueId sum = layer(g, "add", "Add", "", {x, twice});
  const ValueId left = layer(g, "norm_1", "BatchNormalization", "", {sum});
  const ValueId right = layer(g, "beside", "BatchNormalization", R"("center": false)", {x});
  x = layer(g, "norm_2", "BatchNormalization", "",
            {layer(g, "product", "Multiply", "", {left, right})});
  x = layer(g, "relu", "ReLU", "", {layer(g, "residual", "Add", "", {sum, x})});
  std::vector<ValueId> parts = add_opaque(g, x);
  if (extra_ends)
    parts.push_back(
        layer(g, "words", "Embedding", R"("input_dim": 2, "output_dim": 3)", {g.add_input({})}));
  x = layer(g, "head", "Dense", R"("units": 3)", {layer(g, "join", "Concatenate", "", parts)});
  g.outputs = {layer(g, "soft", "Activation", R"("activation": "softmax")", {x})};
  if (extra_ends) g.outputs.push_back(early);
  return rewritten(g, {});
}

void initialize_all(const Graph& graph, const ParameterStore& store) {
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    const at::Tensor host = at::empty(graph.parameters[id].shape, at::kFloat);
    initialize(graph.parameters[id], 1, host);
    if (store.value(id).defined()) store.value(id).copy_(host);
  }
}

// A stage that ends before the named node, and each device's weight in it; negative for none.
struct Part {
  std::string before;
  std::vector<double> weights;
  bool recompute = false;
};

Plan plan_of(const Graph& graph, const std::vector<Part>& parts, int64_t micro_batches = 1) {
  Plan plan{.batch_size = kBatch,
            .micro_batch_size = divide_up(kBatch, micro_batches),
            .bucket_bytes = 1000};
  for (const auto& [before, weights, recompute] : parts) {
    const int64_t begin = plan.stages.empty() ? 0 : plan.stages.back().nodes.end;
    Stage stage{{begin, std::ranges::find(graph.nodes, before, &Node::name) - graph.nodes.begin()},
                {},
                recompute};
    std::vector<double> positive = weights;
    for (double& weight : positive) weight = std::max(0.0, weight);
    const std::vector<int64_t> shares = apportion(plan.micro_batch_size, positive);
    for (int device = 0; device < std::ssize(weights); ++device) {
      if (weights[device] >= 0) stage.replicas.push_back({device, shares[device]});
    }
    plan.stages.push_back(stage);
  }
  check_plan(plan, graph, 4);
  return plan;
}

// A loop of a user's own, on the executor's phases. Returns each rank's parameters.
std::vector<Tensors> train_with_own_loop(const Setting& setting, Plan plan) {
  plan.overlap = setting.transport != Transport::shared_memory;
  std::vector<Tensors> results(plan.devices().size());
  run_workers(
      setting, static_cast<int>(results.size()),
      [&](int id, const Connect& connect, c10::Device device) {
        const Graph graph = everything();
        const CommPlan comm_plan = make_comm_plan(graph, plan);
        const ParameterStore store(graph, comm_plan, {id, device, true, plan.shard_optimizer});
        initialize_all(graph, store);
        const char* sgd =
            R"({"class_name": "SGD", "config": {"learning_rate": 0.05, "momentum": 0.5}})";
        Optimizer optimizer(read_optimizer(Settings::parse(sgd, "optimizer")), store);
        Heartbeat heartbeat;
        Executor executor(graph, plan, comm_plan, store, connect, heartbeat);
        uint64_t number = 0;
        bool has_stolen = false;
        for (const int64_t size : {kBatch, kBatch, int64_t{2}, int64_t{16}}) {
          // One after another comes late, and so loses rows.
          if (plan.stealing.is_on && std::cmp_equal(number % results.size(), id))
            std::this_thread::sleep_for(std::chrono::milliseconds(100));
          const auto rows = [&](const char* name, const Shape& shape, Range mine) {
            return noise(name, batched(size, shape)).slice(0, mine.begin, mine.end).to(device);
          };
          executor.begin({true, RandomKey(++number), size}, [&](const SliceRequest& slice) {
            return Tensors{rows("x", {4, 3}, slice.positions),
                           rows("word", {}, slice.positions).gt(0).to(at::kFloat)};
          });
          while (const std::optional<Executor::Part> part = executor.forward()) {
            has_stolen |= plan.stealing.is_on &&
                          part->positions != share_positions(plan.stages[0], {0, size})[id];
            if (part->positions.empty()) {
              executor.backward({});
              continue;
            }
            executor.backward(
                {part->outputs[0].sub(rows("y", {3}, part->positions)).div(kBatch),
                 part->outputs[1].sub(rows("z", {4, 7}, part->positions)).div(20 * kBatch)});
          }
          executor.reduce();
          apply_update(executor, optimizer);
        }
        EXPECT_EQ(has_stolen, plan.stealing.is_on);
        for (ParameterId which = 0; which < std::ssize(graph.parameters); ++which) {
          results[id].push_back(store.value(which).defined() ? store.value(which).cpu()
                                                             : at::Tensor());
        }
      });
  return results;
}

class ExecutorTest : public OnEachSetting {
 protected:
  // Tensor by tensor, against one CPU that takes each batch whole.
  void expect_one_devices_weights(const Plan& plan) const {
    if (!has_room_for(static_cast<int>(plan.devices().size()))) return;
    const Plan single = plan_of(graph, {{"", {1}}});
    const Tensors expected =
        train_with_own_loop({"", Hardware::cpu, Transport::shared_memory}, single)[0];
    const std::vector<Tensors> ranks = train_with_own_loop(GetParam(), plan);
    for (size_t id = 0; id < graph.parameters.size(); ++id) {
      SCOPED_TRACE(graph.parameters[id].name);
      Tensors copies;
      for (const Tensors& rank : ranks) {
        if (rank.at(id).defined()) copies.push_back(rank[id]);
      }
      ASSERT_FALSE(copies.empty());
      EXPECT_TRUE(close(copies[0], expected[id]));
      for (const at::Tensor& copy : copies)
        EXPECT_TRUE(copy.equal(copies[0])) << "the copies have drifted apart";
    }
  }

  Graph graph = everything();
};

TEST_P(ExecutorTest, Replicas) {
  for (const std::vector<double>& shares :
       std::vector<std::vector<double>>{{1}, {1, 1}, {36, 1}, {0, 1}, {5, 0, 2}, {1, 2, 3, 0}}) {
    SCOPED_TRACE(fmt::format("{}", shares));
    expect_one_devices_weights(plan_of(graph, {{"", shares}}));
  }
}

TEST_P(ExecutorTest, ShardedOptimizerAndAccumulation) {
  for (const int64_t micro_batches : {1, 3}) {
    Plan plan = plan_of(graph, {{"", {3, 1, 2}}}, micro_batches);
    plan.shard_optimizer = true;
    expect_one_devices_weights(plan);
  }
}

TEST_P(ExecutorTest, ReplicasThatTakeRowsFromEachOther) {
  if (GetParam().name != "SharedMemory") return;
  for (const std::vector<double>& shares : {std::vector<double>{1, 2}, {1, 1, 1}}) {
    Plan plan = plan_of(graph, {{"", shares}});
    for (Replica& replica : plan.stages[0].replicas) replica.most = kBatch;
    const auto norm = std::ranges::find(graph.nodes, "norm", &Node::name);
    plan.stealing = {.rows = 1, .nodes = norm - graph.nodes.begin(), .is_on = true};
    expect_one_devices_weights(plan);
  }
}

TEST_P(ExecutorTest, Recomputation) {
  expect_one_devices_weights(
      plan_of(graph, {{"flatten", {1, 2}, true}, {"join", {1, 2}, true}, {"", {1, 2}}}));
}

TEST_P(ExecutorTest, APipelineWithASkipAndATieAcrossItsStages) {
  for (const bool eager : {false, true}) {
    Plan plan = plan_of(
        graph,
        {{"tied", {1}}, {"tied:3", {-1, 1}, true}, {"add", {-1, -1, 1}}, {"", {-1, -1, -1, 1}}}, 5);
    plan.eager = eager;
    expect_one_devices_weights(plan);
  }
}

TEST_P(ExecutorTest, TwoStagesByTwoReplicas) {
  Plan plan = plan_of(graph, {{"tied:3", {1, 3}}, {"", {-1, -1, 2, 1}}}, 3);
  expect_one_devices_weights(plan);
  plan.shard_optimizer = true;
  expect_one_devices_weights(plan);
}

TEST_P(ExecutorTest, DeferredWeightGradients) {
  if (!has_room_for(4)) return;
  Plan plan = plan_of(graph, {{"tied", {1, 3}}, {"tied:3", {-1, -1, 1}}, {"", {-1, 1, -1, 2}}});
  plan.defers_weight_gradients = true;
  expect_one_devices_weights(plan);

  // Micro-batches overlap only where they need no statistics of each other.
  plan = plan_of(graph, {{"tied:3", {1, 3}}, {"", {-1, -1, 2, 1}}}, 5);
  plan.batch_norm = BatchNorm::local;
  const std::vector<Tensors> at_once = train_with_own_loop(GetParam(), plan);
  plan.defers_weight_gradients = true;
  const std::vector<Tensors> deferred = train_with_own_loop(GetParam(), plan);
  for (size_t rank = 0; rank < at_once.size(); ++rank) {
    for (size_t id = 0; id < graph.parameters.size(); ++id)
      EXPECT_TRUE(!at_once[rank][id].defined() || deferred[rank][id].equal(at_once[rank][id]));
  }
}

TEST_P(ExecutorTest, StagesThatReturnToADeviceOrShareSome) {
  expect_one_devices_weights(
      plan_of(graph, {{"norm", {-1, 1}}, {"opaque", {1}}, {"", {-1, 1}}}, 4));
  expect_one_devices_weights(
      plan_of(graph, {{"drop", {1, 1, 1}}, {"opaque", {-1, 0, 1}}, {"", {2, -1, 1}}}, 2));
}

TEST_P(ExecutorTest, AnOpaqueNodeGetsAutogradsGradients) {
  const at::Tensor x = noise("x", {kBatch, 6});
  const at::Tensor kernel = noise("kernel", {6, 6}).requires_grad_();
  const at::Tensor used = noise("used", {6, 5}).requires_grad_();
  const at::Tensor mixed = x.mm(kernel).mm(used).sin();
  mixed.where(mixed.gt(0), mixed.square()).sum().add(x.mm(kernel).cumsum(1).sum()).backward();

  in_groups([&](Communicator& group, c10::Device device) {
    Graph small;
    const char* options = R"("units": 6, "use_bias": false)";
    small.outputs = add_opaque(small, layer(small, "in", "Dense", options, {small.add_input({6})}));
    const Plan plan = plan_of(small, {{"", std::vector(group.size(), 1.0)}});
    const CommPlan comm_plan = make_comm_plan(small, plan);
    const ParameterStore store(small, comm_plan, {group.rank(), device});
    store.value(0).copy_(kernel.detach());
    store.value(1).copy_(used.detach());
    Heartbeat heartbeat;
    Executor executor(
        small, plan, comm_plan, store, [&](const Group&) -> Communicator& { return group; },
        heartbeat);

    executor.begin({true, {}, kBatch}, [&](const SliceRequest& slice) {
      return Tensors{x.slice(0, slice.positions.begin, slice.positions.end).to(device)};
    });
    while (const std::optional<Executor::Part> part = executor.forward()) {
      const Tensors& y = part->outputs;
      executor.backward(
          y.empty() ? y : Tensors{y[0].new_ones(y[0].sizes()), y[1].new_ones(y[1].sizes())});
    }
    executor.reduce();
    EXPECT_TRUE(close(store.gradient(0), kernel.grad()));
    EXPECT_TRUE(close(store.gradient(1), used.grad()));
    EXPECT_EQ(store.gradient(2).cpu().count_nonzero().item<int64_t>(), 0);
  });
}

INSTANTIATE_TEST_SUITE_P(Host, ExecutorTest, settings_without_a_card(),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, ExecutorTest, settings_with_cards(),
                         ::testing::PrintToStringParamName());

// Takes the steps of `fit` on one device, and calls `after` after each.
void take_steps(c10::Device device, const char* optimizer_name, int steps,
                const std::function<void()>& after) {
  Graph graph = everything(/*extra_ends=*/false);
  HeadSpec head{.output = {graph.outputs.front()}};
  head.loss = Settings::parse(R"("sparse_categorical_crossentropy")", "loss");
  head.metrics.push_back(Settings::parse(R"("accuracy")", "metric"));
  const Objective objective(graph, {head}, {});
  KeyValueStore store;
  Heartbeat heartbeat;
  const auto alone = connect(Transport::gloo, {store, ""}, {});
  const auto memory = make_cpu_memory();
  Worker worker{.device = device,
                .memory = *memory,
                .heartbeat = heartbeat,
                .clock = ActivityClock(device),
                .connect = [&](const Group&) -> Communicator& { return *alone; }};
  worker.connect_hosts = worker.connect;
  ModelPart model(graph, plan_of(graph, {{"", {1}}}), worker, true);
  initialize_all(graph, model.store());
  Optimizer optimizer(read_optimizer(Settings::parse(optimizer_name, "optimizer")), model.store());
  Batch batch{{noise("x", {kBatch, 4, 3}).to(device)}};
  batch.targets = {{noise("y", {kBatch}).gt(0).to(at::kFloat).to(device)}, Tensors(1)};
  const auto next = [&](const SliceRequest&) {
    return worker.clock.during(Activity::input, [&] { return Batch(batch); });
  };
  StepRunner runner(model);
  MetricAccumulator metrics(objective);
  worker.clock.switch_to(Activity::compute);
  for (int step = 1; step <= steps; ++step) {
    metrics.add(step, runner.train({kBatch}, next, RandomKey(step), objective, optimizer));
    after();
  }
  metrics.sync();
  EXPECT_FALSE(metrics.bad_step());
  EXPECT_GT(metrics.scores()[0].second, 0);
}

TEST(GpuSteadyStep, NeverWaitsForAllThatIsQueued) {
  const auto drains = reinterpret_cast<int64_t (*)()>(dlsym(RTLD_DEFAULT, "emulated_drains"));
  if (drains == nullptr) GTEST_SKIP() << "only the emulator counts";
  for (const char* optimizer : {R"("sgd")", R"("adam")", R"("adamw")", R"("rmsprop")",
                                R"({"class_name": "SGD", "config": {"clipnorm": 0.1}})"}) {
    std::vector<int64_t> waits;
    take_steps(bind_device(Hardware::gpu, 0), optimizer, 6, [&] { waits.push_back(drains()); });
    EXPECT_EQ(waits.front(), waits.back()) << optimizer;
    EXPECT_GT(drains(), waits.back()) << "settling the metrics should have waited";
  }
}

TEST(SteadyStep, TakesNoNewMemory) {
  const Arena& arena = install_cpu_allocator();
  std::vector<Arena::Usage> usage;
  take_steps(c10::kCPU, R"("adam")", 6, [&] { usage.push_back(arena.usage()); });
  EXPECT_GT(usage[1].bytes, 0);
  EXPECT_EQ(usage[1].bytes, usage.back().bytes);
  EXPECT_EQ(usage[1].peak_bytes, usage.back().peak_bytes);
  EXPECT_EQ(usage[1].mappings, usage.back().mappings);
}

}  // namespace
}  // namespace abreast::engine::testing
