#include "worker/own_code.h"

#include "worker/planning.h"

namespace abreast {
namespace {

size_t output_index(const keras::Architecture& architecture, ValueId value) {
  const auto is_it = [&](const keras::Output& output) { return output.flow.value == value; };
  return std::ranges::find_if(architecture.outputs, is_it) - architecture.outputs.begin();
}

}  // namespace

bool gives_logits(const OwnModel& model, ValueId output) {
  return !model.gives_logits.empty() &&
         model.gives_logits.at(output_index(model.architecture, output));
}

keras::Overrides overrides_for(const Job& job, const OwnCode& own) {
  keras::Overrides overrides = job.overrides;
  if (!own.scores.empty() && !(overrides.losses.empty() && overrides.loss_weights.empty())) {
    throw bad_input("--loss and --loss-weights do not go with a loss that is a function");
  }
  if (!own.optimizer) return overrides;
  if (overrides.optimizer || overrides.learning_rate)
    throw bad_input("--optimizer and --learning-rate do not go with an optimizer of your own");
  overrides.optimizer = "sgd";
  overrides.learning_rate = own.learning_rate;
  return overrides;
}

Subject subject_of(const OwnModel& model, const Objective* objective,
                   const OptimizerSpec* optimizer) {
  const keras::Architecture& architecture = model.architecture;
  Subject subject{architecture.graph, architecture.layers, objective, optimizer, model.placement};
  if (!model.trace) return subject;

  // The job may have frozen some weights, and the objective have left out some outputs.
  subject.trace = [&] {
    Graph traced = model.trace();
    traced.parameters = architecture.graph.parameters;
    const std::vector<ValueId> all = std::exchange(traced.outputs, {});
    for (const ValueId output : architecture.graph.outputs)
      traced.outputs.push_back(all.at(output_index(architecture, output)));
    return traced;
  };
  return subject;
}

}  // namespace abreast
