#include <ATen/ops/cat.h>

#include <nlohmann/json.hpp>

#include "train/layers/layers.h"

namespace abreast::engine::layers {
namespace {

const Json& inner_layer(LayerBuilder& layer) {
  const Json* inner = layer.settings().raw("layer");
  if (inner == nullptr) throw layer.error("it wraps no layer");
  return *inner;
}

std::function<at::Tensor(const Tensors&)> read_merge(Settings& settings) {
  const std::string mode = settings.text("merge_mode", "concat");
  if (mode == "concat") return [](const Tensors& x) { return at::cat(x, -1); };
  if (mode == "sum") return [](const Tensors& x) { return x[0].add(x[1]); };
  if (mode == "ave") return [](const Tensors& x) { return x[0].add(x[1]).div(2); };
  if (mode == "mul") return [](const Tensors& x) { return x[0].mul(x[1]); };
  throw settings.unsupported("merge_mode");
}

ValueId bidirectional(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  std::array<Json, 2> directions{inner_layer(layer), inner_layer(layer)};
  Settings forward(directions[0], "layer");
  const bool returns_sequences = forward.flag("return_sequences", false);
  if (const Json* given = settings.raw("backward_layer")) {
    directions[1] = *given;
  } else {
    directions[1]["config"]["go_backwards"] = !forward.flag("go_backwards", false);
  }
  const MaskedValues states = layer.keyword("initial_state");
  std::array<MaskedValues, 2> outputs;
  for (const int64_t i : {0, 1}) {
    directions[i]["config"]["zero_output_for_mask"] = returns_sequences;
    const Range own = even_part(std::ssize(states), 2, i);
    outputs[i] =
        layer.wrap(directions[i], i == 0 ? "forward_layer" : "backward_layer", layer.use().inputs,
                   {{"initial_state", {states.begin() + own.begin, states.begin() + own.end}}});
  }
  MaskedValue backward = outputs[1][0];
  if (returns_sequences) backward.value = layer.map([](X x) { return x.flip(1); }, backward.value);
  layer.set_mask(backward.mask);
  ValueId result = outputs[0][0].value;
  if (settings.is_null("merge_mode")) {
    layer.add_output(backward);
  } else {
    result = layer.combine(read_merge(settings), {result, backward.value});
  }
  for (const MaskedValues& direction : outputs) {
    for (const MaskedValue& state : std::span(direction).subspan(1)) layer.add_output(state);
  }
  return result;
}

// Runs an operation with each step of each sample as a sample of its own.
class OverSteps final : public Operation {
 public:
  OverSteps(std::shared_ptr<Operation> inner, int64_t steps)
      : inner_(std::move(inner)), steps_(steps) {}

  Tensors forward(Call& call, const Tensors& inputs) const override {
    // The backward pass finds the step as this leaves it.
    const Step step = call.step;
    call.step.batch_size *= steps_;
    call.step.positions = {step.positions.begin * steps_, step.positions.end * steps_};
    Tensors outputs = unfolded(inner_->forward(call, folded(inputs)));
    if (!call.backward_follows) call.step = step;
    return outputs;
  }
  Tensors backward(Call& call, const Tensors& gradients) const override {
    return unfolded(inner_->backward(call, folded(gradients)));
  }
  bool takes_half(c10::Device device) const override { return inner_->takes_half(device); }
  void forward_without_samples(Call& call) const override { inner_->forward_without_samples(call); }
  void backward_without_samples(Call& call) const override {
    inner_->backward_without_samples(call);
  }

 private:
  static Tensors folded(Tensors tensors) {
    for (at::Tensor& x : tensors) x = x.defined() ? x.flatten(0, 1) : x;
    return tensors;
  }
  Tensors unfolded(Tensors tensors) const {
    for (at::Tensor& x : tensors) x = x.defined() ? x.unflatten(0, {-1, steps_}) : x;
    return tensors;
  }

  std::shared_ptr<Operation> inner_;
  int64_t steps_;
};

// The inner layer is built for one step, and then all that it has added is widened.
ValueId time_distributed(LayerBuilder& layer) {
  Graph& graph = layer.graph();
  const ValueId input = layer.input(1);
  const Shape shape = layer.shape(input);
  const size_t first_node = graph.nodes.size();
  const size_t first_value = graph.values.size();
  graph.values[input].erase(graph.values[input].begin());
  const MaskedValues outputs = layer.wrap(inner_layer(layer), "layer", {{input}});
  graph.values[input] = shape;
  if (outputs.size() != 1 || outputs[0].mask ||
      (layer.mask() && layer.shape(*layer.mask()).size() != 1)) {
    throw layer.error("it is supported with one output, and a mask over its steps alone");
  }
  for (Shape& value : std::span(graph.values).subspan(first_value))
    value = batched(shape[0], value);
  for (Node& node : std::span(graph.nodes).subspan(first_node)) {
    if (!node.operation->takes_any_rank())
      node.operation = std::make_shared<OverSteps>(node.operation, shape[0]);
  }
  return outputs[0].value;
}

}  // namespace

Kinds wrappers() {
  return {
      {"Bidirectional", bidirectional, Masks::keep},
      {"TimeDistributed", time_distributed, Masks::keep,
       "It may wrap a model. BatchNormalization in it takes its statistics over all steps, as in "
       "Keras 2."},
  };
}

}  // namespace abreast::engine::layers
