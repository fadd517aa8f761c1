#include "frontends/keras/trial.h"

#include <nlohmann/json.hpp>

#include "frontends/keras/compilation.h"
#include "frontends/keras/weights.h"
#include "runtime/comm/solo.h"
#include "train/data/conform.h"
#include "train/layers/rewrite.h"
#include "train/trainer/step.h"

namespace abreast::engine {
namespace {

Batch conformed(const Batch& batch, const Graph& graph, const Objective& objective) {
  Source source{.batch = [&](int64_t, int64_t) { return batch; }, .batches = 1};
  conform(source, graph, &objective);
  Batch conforming = source.batch(0, 0);
  if (objective.has_varying_divisors())
    conforming.targets.divisors = objective.count_divisors(conforming.inputs, conforming.targets);
  return conforming;
}

// Leaves the gradients in the store, and returns the loss.
double run_backward(Executor& executor, const Graph& graph, const ParameterStore& store,
                    const Objective& objective, const Batch& batch) {
  const Step step{.training = true, .batch_size = size_of(batch)};
  const at::Tensor sums =
      forward_backward(executor, step, [&](const SliceRequest&) { return batch; }, objective);
  executor.reduce();
  add_penalty_gradients(graph, store);
  return objective.metrics().front().read(
      {sums.const_data_ptr<double>(), static_cast<size_t>(sums.numel())});
}

}  // namespace

KerasTrial run_keras_trial(const ModelFile& model, ModelConfig config,
                           const keras::CustomCode* custom, const Batch& batch) {
  const keras::Archive archive(model);
  keras::StoredArchitecture architecture = keras::read_architecture(
      *archive.config,
      {.name = model.name, .data = describe_inputs(batch), .custom = custom, .only_infers = true});
  config.precision = Precision::fp32;
  architecture.apply_options(config);
  const keras::Compilation compilation(archive, architecture.outputs, config, custom);
  std::vector<HeadSpec> heads = compilation.heads();
  describe_labels(batch, heads);
  const Objective objective(architecture.graph, heads, architecture.penalties);

  const Graph graph = rewritten(architecture.graph, {});
  const int64_t size = size_of(batch);
  const Plan plan{size, size, {{.nodes = {0, std::ssize(graph.nodes)}, .replicas = {{0, size}}}}};
  const CommPlan comm_plan = make_comm_plan(graph, plan);
  const ParameterStore store(graph, comm_plan, {});
  Heartbeat heartbeat;
  SoloCommunicator alone;
  Executor executor(
      graph, plan, comm_plan, store, [&](const Group&) -> Communicator& { return alone; },
      heartbeat);
  const keras::ModelState state{architecture, graph, store, heartbeat};
  keras::load_weights(keras::find_weights(archive, architecture), state, 0);
  Optimizer optimizer(compilation.optimizer_spec(), store);
  if (compilation.keeps_optimizer()) {
    keras::load_optimizer_state(
        keras::find_optimizer_state(archive, architecture, optimizer.spec()), state, optimizer);
  }

  KerasTrial trial{
      run_backward(executor, graph, store, objective, conformed(batch, graph, objective))};
  for (const DeclaredWeight& weight : architecture.weights) {
    const at::Tensor& gradient = store.gradient(weight.parameter);
    if (!gradient.defined()) continue;
    trial.gradients[keras::path_in_file(weight)] = gradient.clone();
    trial.updated[keras::path_in_file(weight)] = store.value(weight.parameter);
  }
  apply_update(executor, optimizer);
  return trial;
}

}  // namespace abreast::engine
