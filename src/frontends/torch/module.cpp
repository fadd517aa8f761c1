#include "frontends/torch/module.h"

namespace abreast::engine {

UserModel model_of(const TorchModule& module, std::shared_ptr<UsedParameters> used) {
  UserModel model{.name = module.name,
                  .architecture = {.graph = module.graph, .layers = module.layers},
                  .hooks = {.trace = module.trace,
                            .settings = module.settings,
                            .measure_activations = module.measure_activations,
                            .recompute = module.recompute},
                  .other_tensors = module.other_tensors,
                  .run_gradient_hooks = module.run_gradient_hooks};
  std::vector<ModelOutput>& outputs = model.architecture.outputs;
  for (const auto& [name, gives_logits] : module.outputs)
    outputs.push_back({name, name, {module.graph.outputs.at(outputs.size())}, gives_logits});
  for (const auto& [layer, device] : module.placement) model.placement.push_back({layer, device});

  // Python gets tensors with version counters of their own, since the store's views share one.
  model.initialize = [fill = module.initialize](ParameterId id, const at::Tensor& value) {
    fill(id, value.variable_data());
    return true;
  };
  model.hooks.adopt = [adopt = module.adopt, used = std::move(used),
                       count = module.graph.parameters.size()](const ParameterStore& store) {
    const auto alias = [](const at::Tensor& view) {
      return view.defined() ? view.variable_data() : view;
    };
    Tensors values;
    Tensors gradients;
    for (ParameterId id = 0; std::cmp_less(id, count); ++id) {
      values.push_back(alias(store.value(id)));
      gradients.push_back(alias(store.gradient(id)));
    }
    adopt(values, gradients);
    *used = {.store = &store, .count = count};
  };
  return model;
}

}  // namespace abreast::engine
