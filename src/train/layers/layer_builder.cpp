#include "train/layers/layer_builder.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "train/layers/initializers.h"
#include "train/layers/low_rank.h"
#include "train/optim/weight_rules.h"

namespace abreast::engine {

LayerBuilder::LayerBuilder(Assembly& assembly, LayerUse use, Settings& settings)
    : assembly_(assembly),
      use_(std::move(use)),
      settings_(settings),
      is_marked_trainable_(settings.flag("trainable", true)),
      first_node_(graph().nodes.size()) {
  use_.trainable = use_.trainable && is_marked_trainable_;
  // Attention may be called with keywords alone.
  if (use_.inputs.empty()) use_.inputs = keyword("query");
  if (use_.inputs.empty()) throw error("it has no input");
  if (const MaskedValues given = keyword("mask"); !given.empty())
    use_.inputs.front().mask = given[0].value;
}

LayerBuilder::Values LayerBuilder::inputs() const {
  Values values(use_.inputs.size());
  std::ranges::transform(use_.inputs, values.begin(), &MaskedValue::value);
  return values;
}

ValueId LayerBuilder::input(size_t least_rank) const {
  const Values all = inputs();
  if (all.size() != 1) throw error(fmt::format("it takes 1 input, not {}", all.size()));
  if (const Shape found = shape(all[0]); found.size() < least_rank) {
    throw error(fmt::format("it needs samples with {} or more axes, but gets the shape {}",
                            least_rank, format_shape(found)));
  }
  return all[0];
}

MaskedValues LayerBuilder::keyword(const std::string& name) {
  auto entry = use_.keywords.extract(name);
  return entry ? std::move(entry.mapped()) : MaskedValues();
}

int64_t LayerBuilder::axis(int64_t given, const Shape& shape) const {
  const int64_t axis = given < 0 ? given + std::ssize(shape) : given - 1;
  if (axis < 0 || axis >= std::ssize(shape)) {
    throw error(fmt::format("axis={} is not an axis of its samples, whose shape is {}", given,
                            format_shape(shape)));
  }
  return axis;
}

Shape LayerBuilder::axes(const Shape& shape) const {
  std::set<int64_t> axes;
  for (const int64_t given : settings_.has("axis") ? settings_.sizes("axis") : Shape{-1}) {
    axes.insert(axis(given, shape));
  }
  return {axes.begin(), axes.end()};
}

RandomKey LayerBuilder::random_key() const {
  return RandomKey(settings_.integer("seed", 0)).with(use_.name).with(std::ssize(graph().nodes));
}

LayerBuilder::Weights LayerBuilder::weights(std::initializer_list<WeightSpec> specs) {
  Weights declared;
  for (const WeightSpec& spec : specs) {
    const std::string options = spec.options.empty() ? spec.name : spec.options;
    Parameter parameter{.name = use_.scope + "/" + spec.name, .shape = spec.shape};
    parameter.role = use_.trainable ? spec.role : Parameter::Role::frozen;
    parameter.initializer =
        read_initializer(settings_.nested(options + "_initializer", spec.start), spec.shape);
    parameter.regularizer = read_regularizer(settings_, options + "_regularizer");
    parameter.constraint = read_constraint(settings_, options + "_constraint", spec.shape);
    if (!spec.is_present) continue;
    const std::string holder = spec.holder.empty() ? "" : spec.holder + "/";
    const std::string path = fmt::format("{}vars/{}", holder, held_[holder]++);
    declared.push_back(declare(parameter, path, spec.role));
  }
  return declared;
}

ParameterId LayerBuilder::declare(const Parameter& parameter, const std::string& path,
                                  Parameter::Role role, bool is_saved_by_keras) {
  const size_t known = graph().parameters.size();
  const ParameterId id = graph().add_parameter(parameter);
  if (graph().parameters.size() == known) return id;  // the layer has been used before
  assembly_.weights.push_back({id, use_.name, use_.group, path, use_.place,
                               is_marked_trainable_ && role == Parameter::Role::trainable,
                               is_saved_by_keras});
  return id;
}

ParameterId LayerBuilder::state(int index, int64_t size) {
  if (!assembly_.batch_size)
    throw error("it is stateful, so the model's input needs a fixed batch size");
  const Parameter state{.name = fmt::format("{}/state_{}", use_.scope, index),
                        .shape = {*assembly_.batch_size, size},
                        .role = Parameter::Role::statistic,
                        .is_carried = true};
  return declare(state, fmt::format("vars/state_{}", index), state.role,
                 /*is_saved_by_keras=*/false);
}

ValueId LayerBuilder::emit_with_lora(std::shared_ptr<Operation> operation, Weights weights,
                                     const Shape& output) {
  if (!settings_.has("lora_rank"))
    return emit(std::move(operation), {input()}, std::move(weights), {output}).front();
  if (use_.for_keras_2) throw settings_.unsupported("lora_rank");
  const auto rank = settings_.positive("lora_rank");
  const Parameter whole = graph().parameters[weights.front()];
  graph().parameters[weights.front()].role = Parameter::Role::frozen;
  const auto factor = [&](const std::string& name, const Shape& shape, const char* start) {
    const Parameter parameter{
        .name = fmt::format("{}/{}", use_.scope, name),
        .shape = shape,
        .role = use_.trainable ? Parameter::Role::trainable : Parameter::Role::frozen,
        .initializer = read_initializer(Settings(start, "initializer"), shape),
        .regularizer = whole.regularizer};
    return declare(parameter, "vars/" + name, Parameter::Role::trainable,
                   /*is_saved_by_keras=*/false);
  };
  Shape left = whole.shape;
  left.back() = rank;
  const LowRankUpdate update{
      weights.front(), factor("lora_a", left, "he_uniform"),
      factor("lora_b", {rank, whole.shape.back()}, "zeros"),
      settings_.number("lora_alpha", static_cast<double>(rank)) / static_cast<double>(rank)};
  assembly_.low_rank_updates.push_back(update);
  weights.insert(weights.end(), {update.left, update.right});
  return emit(with_low_rank_update(std::move(operation), update.scale), {input()},
              std::move(weights), {output})
      .front();
}

LayerBuilder::Values LayerBuilder::emit(std::shared_ptr<Operation> operation, Values inputs,
                                        Weights weights, const std::vector<Shape>& outputs) const {
  for (const Shape& output : outputs) {
    if (std::ranges::any_of(output, [](int64_t size) { return size < 1; }))
      throw cannot_take(inputs);
  }
  Node node{.layers = {use_.name},
            .operation = std::move(operation),
            .inputs = std::move(inputs),
            .parameters = std::move(weights),
            .precision = use_.precision};
  node.recipe = fmt::format("{} #{}", settings_.recipe(), graph().nodes.size() - first_node_);
  return graph().add_node(std::move(node), outputs);
}

ValueId LayerBuilder::compute(std::function<at::Tensor(const Tensors&, const Tensors&)> body,
                              Values inputs, Weights weights, const Shape& output) const {
  auto function = std::make_shared<Function>(
      [body = std::move(body)](const Tensors& x, const Tensors& w) { return Tensors{body(x, w)}; });
  return emit(std::move(function), std::move(inputs), std::move(weights), {output}).front();
}

// A batch of no samples shows the shape, and takes no memory whatever that is.
ValueId LayerBuilder::combine(std::function<at::Tensor(const Tensors&)> body,
                              const Values& inputs) const {
  Shape output;
  try {
    Tensors none;
    for (const ValueId input : inputs) none.push_back(at::empty(batched(0, shape(input))));
    output = body(none).sizes().vec();
  } catch (const c10::Error&) {
    throw cannot_take(inputs);
  }
  if (output.empty() || output.front() != 0) throw error("it would mix the samples of a batch");
  output.erase(output.begin());
  return compute([body = std::move(body)](const Tensors& x, const Tensors&) { return body(x); },
                 inputs, {}, output);
}

ValueId LayerBuilder::map(std::function<at::Tensor(const at::Tensor&)> body, ValueId input) const {
  return combine([body = std::move(body)](const Tensors& x) { return body(x[0]); }, {input});
}

MaskedValues LayerBuilder::wrap(const Json& inner, const std::string& holder, MaskedValues inputs,
                                std::map<std::string, MaskedValues> keywords) const {
  LayerUse use = use_;
  use.scope += "/" + holder;
  use.group += "/" + holder;
  use.inputs = std::move(inputs);
  use.keywords = std::move(keywords);
  const size_t known = assembly_.weights.size();
  MaskedValues outputs = assembly_.add_inner(inner, std::move(use));
  // They are the wrapper's.
  for (DeclaredWeight& weight : std::span(assembly_.weights).subspan(known)) {
    weight.path = weight.layer_group.substr(use_.group.size() + 1) + "/" + weight.path;
    weight.layer_group = use_.group;
  }
  return outputs;
}

void LayerBuilder::penalize(ValueId value, Regularizer regularizer) const {
  if (regularizer == Regularizer()) return;
  const auto of_each_sample = [=](const at::Tensor& x) {
    return penalty_of(regularizer, x).unsqueeze(-1).flatten(1).sum(1);
  };
  assembly_.penalties.push_back(map(of_each_sample, value));
}

MaskedValues LayerBuilder::finish(ValueId first_output) {
  if (!use_.keywords.empty()) {
    throw error(
        fmt::format("it is called with {}, which is not supported", use_.keywords.begin()->first));
  }
  if (graph().nodes.size() == first_node_) {
    first_output = emit(std::make_shared<Identity>(), {first_output}, {}, {shape(first_output)})[0];
  }
  outputs_.front().value = first_output;
  const Regularizer activity = read_regularizer(settings_, "activity_regularizer");
  for (const MaskedValue& output : outputs_) penalize(output.value, activity);
  settings_.finish();
  return outputs_;
}

Error LayerBuilder::error(const std::string& problem) const {
  return bad_input("{}: {}", settings_.owner(), problem);
}

Error LayerBuilder::cannot_take(const Values& values) const {
  std::vector<std::string> shapes(values.size());
  std::ranges::transform(values, shapes.begin(),
                         [&](ValueId id) { return format_shape(shape(id)); });
  return error(fmt::format("it cannot take samples of shape {}", fmt::join(shapes, " and ")));
}

}  // namespace abreast::engine
