#include "worker/keras_trial.h"

#include <nlohmann/json.hpp>

#include "comm/solo.h"
#include "keras/weights.h"
#include "model/rewrite.h"
#include "worker/executor.h"
#include "worker/origin.h"
#include "worker/own_feeding.h"

namespace abreast {
namespace {

Portion conformed(const Portion& batch, const Graph& graph, const Objective& objective) {
  Source source{.batch = [&](int64_t, int64_t) { return batch; }, .batches = 1};
  conform(source, graph, &objective);
  Portion portion = source.batch(0, 0);
  if (objective.has_varying_divisors())
    portion.targets.divisors = objective.count_divisors(portion.inputs, portion.targets);
  return portion;
}

// Leaves the gradients in the store, and returns the loss.
double run_backward(Executor& executor, const Graph& graph, const ParameterStore& store,
                    const Objective& objective, const Portion& portion) {
  const Step step{.training = true, .batch_size = size_of(portion)};
  executor.begin(step, [&](const Want&) { return portion.inputs; });
  at::Tensor sums;
  while (const std::optional<Executor::Part> part = executor.forward()) {
    const Objective::Score score = objective.score(step, part->outputs, portion.targets);
    sums = score.sums;
    executor.backward(score.gradients);
  }
  executor.reduce();
  objective.add_weight_penalty(sums, weight_penalty(graph, store), step.batch_size);
  add_penalty_gradients(graph, store);
  return objective.gauges().front().read(
      {sums.const_data_ptr<double>(), static_cast<size_t>(sums.numel())});
}

}  // namespace

KerasTrial run_keras_trial(const keras::ModelSource& model, keras::Overrides overrides,
                           const keras::CustomCode* custom, const Portion& batch) {
  const keras::Archive archive(model);
  keras::Architecture architecture = keras::read_architecture(
      *archive.config,
      {.name = model.name, .data = describe_inputs(batch), .custom = custom, .only_infers = true});
  overrides.precision = Precision::fp32;
  apply_overrides(architecture, overrides);
  const keras::Compilation compilation(archive, architecture.outputs, overrides);
  std::vector<HeadSpec> heads = compilation.heads(custom);
  describe_labels(batch, heads);
  const Objective objective(architecture.graph, heads, architecture.penalties);

  const Graph graph = rewritten(architecture.graph, {});
  const int64_t size = size_of(batch);
  const Plan plan{size, size, {{.nodes = {0, std::ssize(graph.nodes)}, .replicas = {{0, size}}}}};
  const Program program = make_program(graph, plan);
  const ParameterStore store(graph, program, {});
  Journal journal;
  SoloCommunicator alone;
  Executor executor(
      graph, plan, program, store, [&](const Group&) -> Communicator& { return alone; }, journal);
  const keras::ModelState state{architecture, graph, store, journal};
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
  executor.update(optimizer);
  return trial;
}

}  // namespace abreast
