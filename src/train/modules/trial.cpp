#include "train/modules/trial.h"

#include <ATen/ops/full.h>

#include "runtime/executor/elements.h"
#include "runtime/executor/precision.h"
#include "runtime/executor/sharing.h"
#include "runtime/sharding/work_meter.h"
#include "train/modules/user_function.h"

namespace abreast::engine {
namespace {

constexpr int64_t kTrialRows = 2;
constexpr int64_t kTrialBatch = 2 * kTrialRows;

// Code may refuse made-up values. If it mixes samples after all, a micro-batch's mesh says so.
Traffic traffic_of(const std::function<void()>& run) {
  const int64_t before = MirrorCommunicator::instance().collectives();
  Division division;
  try {
    const sharding::WorkMeter meter(division);
    run();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
  return {MirrorCommunicator::instance().collectives() - before,
          division.gathered_bytes() / kTrialBatch};
}

Tensors made_up_rows(const Graph& graph, const std::vector<ValueId>& values, c10::Device device) {
  Tensors examples;
  for (const ValueId value : values) examples.push_back(made_up_samples(graph, value));
  return repeated(examples, kTrialRows, device);
}

// A module may be larger than a device, so large weights take no memory, and gradients are dropped.
void run_node(const Graph& graph, NodeId id, const Step& step, c10::Device device) {
  constexpr int64_t kMostRealBytes = 1 << 20;
  const Node& node = graph.nodes[id];
  const std::vector<bool> needs_gradient = graph.values_needing_gradients();
  Call call{.step = step,
            .backward_follows = step.training && graph.has_gradient(id, needs_gradient),
            .device = device};
  for (const ParameterId used : node.parameters) {
    const Parameter& parameter = graph.parameters[used];
    const bool learns = parameter.role == Parameter::Role::trainable;
    const at::Tensor value = at::full({}, 0.01, at::TensorOptions(device).dtype(type_of(parameter)))
                                 .expand(parameter.shape);
    const bool is_real =
        parameter.role == Parameter::Role::statistic || parameter.bytes() <= kMostRealBytes;
    call.parameters.push_back(is_real ? value.clone() : value);
    call.gradients.push_back(learns ? value.new_empty({0}) : at::Tensor());
  }
  for (const ValueId input : node.inputs) call.wants_gradient.push_back(needs_gradient[input]);
  Tensors outputs = run_forward(graph, node, call,
                                repeated(node.operation->example_inputs(), kTrialRows, device));
  if (call.backward_follows) run_backward(graph, node, call, std::move(outputs));
}

}  // namespace

void try_user_code(Graph& graph, const Objective* objective, bool training, BatchNorm batch_norm,
                   const Worker& worker) {
  const Step step{.training = training,
                  .batch_size = kTrialBatch,
                  .positions = {0, kTrialRows},
                  .sharing = share_with_mirror(kTrialRows, kTrialBatch, batch_norm)};
  std::vector<Traffic*> found;
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    if (!graph.nodes[id].operation->has_open_shapes()) continue;
    worker.heartbeat.enter(Phase::setting_up, "trying the model");
    found.push_back(&graph.nodes[id].traffic);
    *found.back() = traffic_of([&] { run_node(graph, id, step, worker.device); });
  }
  if (graph.loss.is_user_code && !graph.loss.takes_plain_tensors) {
    found.push_back(&graph.loss.traffic);
    *found.back() = traffic_of([&] {
      objective->score(step, made_up_rows(graph, graph.outputs, worker.device),
                       objective->made_up_targets(kTrialRows, kTrialBatch, worker.device));
    });
  }
  if (found.empty()) return;

  // Every worker must make the same plan, even if one of them had no room for the trial.
  std::vector<double> own;
  for (const Traffic* traffic : found)
    own.insert(own.end(), {static_cast<double>(traffic->collectives), traffic->sample_bytes});
  for (const std::vector<double>& row : worker.gather(worker.everyone(), own)) {
    for (size_t i = 0; i < found.size(); ++i) {
      found[i]->collectives = std::max<int64_t>(found[i]->collectives, std::llround(row[2 * i]));
      found[i]->sample_bytes = std::max(found[i]->sample_bytes, row[2 * i + 1]);
    }
  }
}

}  // namespace abreast::engine
