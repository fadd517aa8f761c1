#pragma once

#include "train/layers/layer_builder.h"

namespace abreast::engine {

struct Activation {
  std::string name;  // empty if it has options of its own
  std::function<at::Tensor(const at::Tensor&)> apply;
  std::optional<double> leak;  // if it is a ReLU, its slope below 0
};

// The activation in the option `key`: a function's name, or a layer without weights.
Activation read_activation(Settings& settings, const std::string& key, const std::string& fallback);

// Always a node of its own, so that a loss can take the logits from in front of it.
class ActivationNode final : public Function {
 public:
  explicit ActivationNode(const Activation& activation);
  const Activation& activation() const { return activation_; }
  bool takes_any_rank() const override { return true; }

 private:
  Activation activation_;
};

// Lowers the hidden scores so far that a softmax gives them nothing, as far as their type reaches.
at::Tensor mask_scores(const at::Tensor& scores, const at::Tensor& hidden);

// Emits the layer's "activation" option, if that does anything.
ValueId emit_activation(LayerBuilder& layer, ValueId input);

}  // namespace abreast::engine
