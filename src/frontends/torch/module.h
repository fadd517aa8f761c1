#pragma once

// The front end for a torch.nn.Module. The Python package builds its graph, with nodes that call
// back into the module, and lends the engine the functions below.

#include "frontends/common/user_model.h"
#include "train/modules/user_function.h"

namespace abreast::engine {

struct TorchModule {
  std::string name;
  Graph graph;
  std::vector<std::string> layers;
  std::vector<std::pair<std::string, bool>> outputs;  // each name, and whether it gives logits
  std::vector<std::pair<std::string, std::string>> placement;  // each layer, and its device
  std::function<Graph()> trace;
  std::function<void(ParameterId, const at::Tensor&)> initialize;
  // Takes the tensors that the module's parameters and their gradients must alias from now on.
  std::function<void(const Tensors& values, const Tensors& gradients)> adopt;
  std::function<std::map<std::string, at::Tensor>()> other_tensors;
  std::function<void()> run_gradient_hooks;
  std::function<std::string()> settings;
  decltype(ModelHooks::measure_activations) measure_activations;
  decltype(ModelHooks::recompute) recompute;
};

// The module's nodes note in `used` which parameters each backward pass has reached.
UserModel model_of(const TorchModule& module, std::shared_ptr<UsedParameters> used);

}  // namespace abreast::engine
