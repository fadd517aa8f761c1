#include "frontends/cpp/sequences.h"

#include <numeric>

#include "runtime/executor/function.h"
#include "train/layers/layer_registry.h"

namespace abreast::engine {
namespace {

enum class Padding { is_ignored, is_masked, is_zeroed };

Padding padding_in(const Settings& layer) {
  using enum Padding;
  static const std::map<std::string, Padding> kinds{{"Activation", is_ignored},
                                                    {"Add", is_ignored},
                                                    {"BatchNormalization", is_masked},
                                                    {"Bidirectional", is_masked},
                                                    {"Concatenate", is_ignored},
                                                    {"Conv1D", is_zeroed},
                                                    {"Conv2D", is_zeroed},
                                                    {"Dense", is_ignored},
                                                    {"Dropout", is_ignored},
                                                    {"ELU", is_ignored},
                                                    {"Embedding", is_ignored},
                                                    {"GRU", is_masked},
                                                    {"GlobalAveragePooling1D", is_masked},
                                                    {"LSTM", is_masked},
                                                    {"LayerNormalization", is_ignored},
                                                    {"LeakyReLU", is_ignored},
                                                    {"ReLU", is_ignored},
                                                    {"Reshape", is_ignored},
                                                    {"SimpleRNN", is_masked}};
  if (const auto found = kinds.find(layer.class_name()); found != kinds.end()) return found->second;
  std::string hint = "these can:";
  for (const auto& [name, padding] : kinds) hint += " " + name;
  throw bad_input("{} cannot take a sequence()", layer.owner()).with_hint(hint);
}

void declare(Graph& graph, ValueId value) {
  Sequences& sequences = graph.sequences;
  sequences.values.insert(value);
  sequences.multiple =
      std::lcm(sequences.multiple, sequences.most_steps / graph.values[value].front());
}

ValueId add_function(Graph& graph, const std::string& layer, std::vector<ValueId> inputs,
                     const Shape& shape, const std::function<at::Tensor(const Tensors&)>& body) {
  const auto function = std::make_shared<Function>(
      [=](const Tensors& x, const Tensors&) { return Tensors{body(x)}; });
  const ValueId output =
      graph
          .add_node({.layers = {layer}, .operation = function, .inputs = std::move(inputs)},
                    {shape})
          .front();
  declare(graph, output);
  return output;
}

at::Tensor zero_padding(const Tensors& x) {
  Shape shape = x[1].sizes().vec();
  shape.resize(x[0].dim(), 1);
  return x[0].mul(x[1].reshape(shape));
}

// A layer's values that are sequences are those that double when it is built for inputs of twice
// the length. Nothing else of it may change.
ValueId add_twice(Graph& graph, const std::string& name, const Settings& settings,
                  const MaskedValues& inputs) {
  const size_t first = graph.values.size();
  Graph longer{.values = graph.values, .parameters = graph.parameters};
  for (const ValueId value : graph.sequences.values) longer.values[value].front() *= 2;
  const ValueId output = add_layer(graph, name, settings, inputs);
  add_layer(longer, name, settings, inputs);
  bool scales = std::ranges::equal(graph.parameters, longer.parameters, {}, &Parameter::shape,
                                   &Parameter::shape) &&
                graph.values.size() == longer.values.size();
  for (size_t value = first; scales && value < graph.values.size(); ++value) {
    Shape shape = graph.values[value];
    if (shape == longer.values[value]) continue;
    scales = graph.sequences.most_steps % shape.front() == 0;
    shape.front() *= 2;
    scales = scales && shape == longer.values[value];
    if (scales) declare(graph, static_cast<ValueId>(value));
  }
  if (scales) return output;
  throw bad_input("{} does not work alike on sequences of any length", settings.owner())
      .with_hint(
          "a convolution needs padding \"same\", and most_steps must be a multiple of the strides "
          "together");
}

}  // namespace

void SequenceBuilder::add_input(Graph& graph, ValueId input) {
  const int64_t steps = graph.values[input].front();
  if (steps < 1 || (!masks_.empty() && steps != graph.sequences.most_steps))
    throw bad_input("a model's sequences must all have the same most_steps, of 1 or more");
  graph.sequences.most_steps = steps;
  declare(graph, input);
  if (!masks_.empty()) return;
  declare(graph, masks_[steps] = graph.add_input({steps}));
  graph.inputs.pop_back();  // it must be the last
}

void SequenceBuilder::finish(Graph& graph) const {
  if (!masks_.empty()) graph.inputs.push_back(masks_.at(graph.sequences.most_steps));
}

ValueId SequenceBuilder::mask_for(Graph& graph, const std::string& layer, ValueId sequence) {
  const int64_t most = graph.sequences.most_steps;
  const int64_t steps = graph.values[sequence].front();
  if (!masks_.contains(steps)) {
    masks_[steps] = add_function(graph, layer, {masks_.at(most)}, {steps}, [=](const Tensors& x) {
      return x[0].slice(1, 0, std::nullopt, most / steps).contiguous();
    });
  }
  return masks_.at(steps);
}

ValueId SequenceBuilder::add_layer(Graph& graph, const std::string& name, const Settings& settings,
                                   std::vector<ValueId> inputs) {
  const auto is_sequence = [&](ValueId value) { return graph.sequences.values.contains(value); };
  MaskedValues flows(inputs.size());
  std::ranges::transform(inputs, flows.begin(), [](ValueId value) { return MaskedValue{value}; });
  if (std::ranges::none_of(inputs, is_sequence))
    return abreast::engine::add_layer(graph, name, settings, flows);

  const Padding padding = padding_in(settings);
  const ValueId first = inputs.front();
  const Shape shape = graph.values[first];
  if (padding == Padding::is_masked) flows.front().mask = mask_for(graph, name, first);
  if (padding == Padding::is_zeroed && std::ranges::count(graph.inputs, first) == 0)
    flows.front().value =
        add_function(graph, name, {first, mask_for(graph, name, first)}, shape, zero_padding);
  const ValueId output = add_twice(graph, name, settings, flows);
  if (padding == Padding::is_ignored &&
      (!is_sequence(output) || graph.values[output].front() != shape.front()))
    throw bad_input("{} must keep the steps of a sequence() apart", settings.owner());
  return output;
}

}  // namespace abreast::engine
