#include <ATen/ops/from_blob.h>

#include <nlohmann/json.hpp>

#include "base/overloaded.h"
#include "base/text.h"
#include "core/hardware/device.h"
#include "frontends/cpp/model_parts.h"
#include "runtime/executor/elements.h"
#include "runtime/executor/function.h"
#include "train/layers/layer_registry.h"
#include "train/modules/user_function.h"

namespace abreast {

using namespace engine;

namespace {

ValueId checked(const Graph& graph, Value value) {
  if (value.id < 0 || value.id >= std::ssize(graph.values))
    throw bad_input("that value is not of this model");
  return value.id;
}

void add_name(Model::Parts& parts, const std::string& name) {
  std::vector<std::string>& layers = parts.model.architecture.layers;
  if (std::ranges::count(layers, name) == 0) layers.push_back(name);
  if (!parts.device.empty()) parts.model.placement.push_back({name, parts.device});
}

Json described(const std::string& kind, const Arguments& settings) {
  Json config = Json::object();
  const Overloaded to_json{[](const std::shared_ptr<const Object>& inner) {
                             return described(inner->kind, inner->settings);
                           },
                           [](const auto& value) { return Json(value); }};
  for (const auto& [key, argument] : settings) config[key] = std::visit(to_json, argument.value);
  return {{"class_name", kind}, {"config", config}};
}

ValueId as_float(Graph& graph, const std::string& layer, ValueId input) {
  if (type_of(graph, input) == at::kFloat) return input;
  const auto cast = std::make_shared<Function>(
      [](const Tensors& x, const Tensors&) { return Tensors{x[0].to(at::kFloat)}; });
  const ValueId output = graph
                             .add_node({.layers = {layer}, .operation = cast, .inputs = {input}},
                                       {Shape(graph.values[input])})
                             .front();
  if (graph.sequences.values.contains(input)) graph.sequences.values.insert(output);
  return output;
}

at::Tensor outside_allocator(const at::Tensor& tensor) {
  const auto values = std::make_shared<std::vector<float>>(tensor.numel());
  return at::from_blob(values->data(), tensor.sizes(), [values](void*) {}).copy_(tensor.detach());
}

// A tensor that two modules share is one parameter.
ParameterId declare(Model::Parts& parts, const std::string& name, const at::Tensor& tensor,
                    Parameter::Role role) {
  for (const auto& [id, held] : parts.held) {
    if (held.tensor.is_same(tensor)) return id;
  }
  if (tensor.scalar_type() != at::kFloat || !tensor.is_cpu())
    throw bad_input("{} must be float32, and on the host; Abreast moves it", name);
  const ParameterId id = parts.model.architecture.graph.add_parameter(
      {.name = name, .shape = tensor.sizes().vec(), .role = role});
  if (!parts.held.emplace(id, Model::Parts::Held{tensor, outside_allocator(tensor)}).second)
    throw bad_input("two modules have a tensor named {}", name);
  tensor.set_data(parts.held[id].first);
  return id;
}

// A module's members cannot be replaced, so they take on the given tensors' data, and hand their
// gradients back.
auto binder(const std::vector<Model::Parts::Held>& held, const Tensors& constants) {
  return [held, constants, bound = std::make_shared<Tensors>()](const Tensors& given) {
    const Tensors earlier = std::exchange(*bound, given);
    for (size_t i = 0; i < held.size(); ++i) {
      if (!earlier.empty()) earlier[i].mutable_grad() = held[i].tensor.grad();
      const at::Tensor& data = given.empty() ? held[i].first : given[i];
      held[i].tensor.set_data(data);
      held[i].tensor.requires_grad_(data.requires_grad()).mutable_grad().reset();
    }
    for (const at::Tensor& constant : given.empty() ? Tensors() : constants)
      constant.set_data(constant.to(given.front().device()));
  };
}

}  // namespace

UserModel Model::Parts::finished() const {
  UserModel own = model;
  if (own.architecture.outputs.empty())
    throw bad_input("{} has no output", own.name).with_hint("call output() on it");
  sequences.finish(own.architecture.graph);
  own.initialize = [this](ParameterId id, const at::Tensor& value) {
    return held.contains(id) && value.copy_(held.at(id).first).defined();
  };
  return own;
}

Model::Model(const std::string& name) : parts_(std::make_unique<Parts>()) {
  parts_->model.name = name;
}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

Value Model::input(const std::vector<int64_t>& shape, at::ScalarType type) {
  Graph& graph = parts_->model.architecture.graph;
  set_type(graph, graph.add_input(shape), type);
  return {graph.inputs.back()};
}

Value Model::sequence(int64_t most_steps, const std::vector<int64_t>& step_shape,
                      at::ScalarType type) {
  const Value added = input(batched(most_steps, step_shape), type);
  parts_->sequences.add_input(parts_->model.architecture.graph, added.id);
  return added;
}

void Model::note(const std::string& topic, const std::string& text) {
  parts_->model.metadata[topic] = text;
}

void Model::output(Value value) {
  Architecture& architecture = parts_->model.architecture;
  const std::string name = fmt::format("output_{}", architecture.outputs.size());
  architecture.graph.outputs.push_back(checked(architecture.graph, value));
  architecture.outputs.push_back({name, name, {value.id}, parts_->gives_logits[value.id]});
}

Value Model::layer(const std::string& kind, const Arguments& settings,
                   const std::vector<Value>& inputs) {
  Architecture& architecture = parts_->model.architecture;
  Json description = described(kind, settings);
  description["config"].emplace("name",
                                fmt::format("{}_{}", lowercase(kind), architecture.layers.size()));
  Settings read(description, "layer");
  const std::string name = read.text("name", "");
  std::vector<ValueId> ids;
  ids.reserve(inputs.size());
  for (const Value input : inputs)
    ids.push_back(as_float(architecture.graph, name, checked(architecture.graph, input)));
  add_name(*parts_, name);
  return {parts_->sequences.add_layer(architecture.graph, name, read, ids)};
}

std::vector<Value> Model::module(const std::string& name, const Module& module,
                                 const std::vector<Value>& inputs) {
  Graph& graph = parts_->model.architecture.graph;
  UserNode node{.layers = {name}, .run = module.forward, .is_per_sample = module.is_per_sample};
  for (const auto& [key, tensor] : module.parameters) {
    node.parameters.push_back(
        declare(*parts_, fmt::format("{}.{}", name, key), tensor,
                tensor.requires_grad() ? Parameter::Role::trainable : Parameter::Role::frozen));
  }
  Tensors constants;  // such as counters and masks
  for (const auto& [key, tensor] : module.buffers) {
    if (tensor.scalar_type() != at::kFloat) {
      constants.push_back(tensor);
    } else {
      node.parameters.push_back(declare(*parts_, fmt::format("{}.{}", name, key), tensor,
                                        key.find("running_") == std::string::npos
                                            ? Parameter::Role::frozen
                                            : Parameter::Role::statistic));
    }
  }
  std::vector<Parts::Held> held;
  held.reserve(node.parameters.size());
  for (const ParameterId id : node.parameters) held.push_back(parts_->held.at(id));
  node.bind = binder(held, constants);

  Tensors examples;
  for (const Value input : inputs) {
    node.inputs.push_back(checked(graph, input));
    if (graph.sequences.values.contains(input.id))
      throw bad_input("the module '{}' cannot take a sequence(), whose padding it would see", name);
    examples.push_back(made_up_samples(graph, input.id).clone());
  }
  node.example_outputs = module.forward(examples, /*training=*/false);
  add_name(*parts_, name);
  std::vector<Value> outputs;
  for (const ValueId output : add_user_node(graph, node)) {
    const at::Tensor& example = node.example_outputs[outputs.size()];
    if (example.dim() == 0 || example.size(0) != 2)
      throw bad_input("'{}' must give tensors with the batch as their first axis", name);
    parts_->gives_logits[output] = !are_probabilities(example) && example.requires_grad();
    outputs.push_back({output});
  }
  return outputs;
}

std::vector<int64_t> Model::shape_of(Value value) const {
  const Graph& graph = parts_->model.architecture.graph;
  return graph.values[checked(graph, value)];
}

std::vector<std::pair<std::string, std::vector<int64_t>>> Model::weight_shapes() const {
  std::vector<std::pair<std::string, Shape>> shapes;
  for (const Parameter& parameter : parts_->model.architecture.graph.parameters)
    shapes.emplace_back(parameter.name, parameter.shape);
  return shapes;
}

std::string Model::device_of(const std::string& layer) const {
  if (std::ranges::count(parts_->model.architecture.layers, layer) == 0)
    throw bad_input("there is no layer '{}'", layer);
  const std::vector<PlaceRule>& rules = parts_->model.placement;
  const auto rule = std::ranges::find(rules, layer, &PlaceRule::layers);
  return rule == rules.end() ? "" : rule->device;
}

DeviceScope::DeviceScope(Model& model, const std::string& device)
    : parts_(model.parts()), outer_(std::exchange(parts_.device, parse_device(device).name())) {}

DeviceScope::~DeviceScope() {
  parts_.device = outer_;
}

}  // namespace abreast
