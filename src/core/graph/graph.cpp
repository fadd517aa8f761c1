#include "core/graph/graph.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "base/text.h"

namespace abreast::engine {

ValueId Graph::add_input(Shape shape) {
  inputs.push_back(static_cast<ValueId>(values.size()));
  values.push_back(std::move(shape));
  return inputs.back();
}

ParameterId Graph::add_parameter(Parameter parameter) {
  const auto existing = std::ranges::find(parameters, parameter.name, &Parameter::name);
  const auto id = static_cast<ParameterId>(existing - parameters.begin());
  if (existing == parameters.end()) {
    parameters.push_back(std::move(parameter));
  } else if (existing->shape != parameter.shape) {
    throw bad_input("{} is used with the shape {} and with {}", parameter.name,
                    format_shape(existing->shape), format_shape(parameter.shape));
  }
  return id;
}

std::vector<ValueId> Graph::add_node(Node node, const std::vector<Shape>& output_shapes) {
  for (const ValueId input : node.inputs) {
    if (input < 0 || input >= std::ssize(values)) {
      throw internal_error("'{}' reads a value that no earlier node makes", node.layers.front());
    }
  }
  const std::string wanted = node.name.empty() ? node.layers.front() : node.name;
  node.name = wanted;
  // Counted in one pass, since a shared layer may have thousands of uses.
  const auto is_use = [&](const Node& other) {
    return other.name.starts_with(wanted) &&
           (other.name.size() == wanted.size() || other.name[wanted.size()] == ':');
  };
  for (int64_t use = std::ranges::count_if(nodes, is_use) + 1;
       std::ranges::count(nodes, node.name, &Node::name) > 0; ++use) {
    node.name = fmt::format("{}:{}", wanted, use);
  }
  if (std::ssize(nodes) == limits::kNodes) {
    throw bad_input("the model has more than {} operations", format_count(limits::kNodes));
  }
  for (const Shape& shape : output_shapes) {
    element_count(shape);
    node.outputs.push_back(static_cast<ValueId>(values.size()));
    values.push_back(shape);
  }
  return nodes.emplace_back(std::move(node)).outputs;
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(values.size());
  for (const Node& node : nodes) {
    for (const ValueId input : node.inputs) ++counts[input];
  }
  for (const ValueId output : outputs) ++counts[output];
  return counts;
}

std::vector<bool> Graph::values_needing_gradients() const {
  std::vector<bool> needs(values.size());
  const auto trainable = [&](ParameterId id) {
    return parameters[id].role == Parameter::Role::trainable;
  };
  for (const Node& node : nodes) {
    const bool learns = std::ranges::any_of(node.parameters, trainable) ||
                        std::ranges::any_of(node.inputs, [&](ValueId id) { return needs[id]; });
    for (const ValueId output : node.outputs) needs[output] = learns && element(output).is_real;
  }
  return needs;
}

bool Graph::has_gradient(NodeId id, const std::vector<bool>& needing_gradients) const {
  return std::ranges::any_of(nodes[id].outputs,
                             [&](ValueId output) { return needing_gradients[output]; });
}

bool Graph::uses_batch(int64_t id) const {
  return nodes[id].traffic.collectives > 0 ||
         std::ranges::any_of(nodes[id].parameters, [&](ParameterId used) {
           return parameters[used].role == Parameter::Role::statistic &&
                  !parameters[used].is_carried;
         });
}

bool Graph::mixes_samples() const {
  return std::ranges::any_of(nodes, [](const Node& node) { return node.traffic.collectives > 0; });
}

int64_t Graph::side_by_side(int64_t first, int64_t limit) const {
  const auto is_independent = [&](int64_t id) {
    const auto are_apart = [](const std::vector<int>& some, const std::vector<int>& others) {
      return std::ranges::find_first_of(some, others) == some.end();
    };
    return uses_batch(id) && nodes[id].traffic.collectives == 0 &&
           std::all_of(nodes.begin() + first, nodes.begin() + id, [&](const Node& earlier) {
             return are_apart(nodes[id].inputs, earlier.outputs) &&
                    are_apart(nodes[id].parameters, earlier.parameters);
           });
  };
  int64_t end = first;
  while (end < limit && is_independent(end)) ++end;
  return std::max(end, first + 1);
}

void Graph::check_batch_size(int64_t size) const {
  for (const Parameter& parameter : parameters) {
    if (!parameter.is_carried || parameter.shape.front() == size) continue;
    throw bad_input("layer '{}' is stateful, so every batch must have {} samples, and one has {}",
                    parameter.name.substr(0, parameter.name.rfind('/')), parameter.shape.front(),
                    size)
        .with_hint(fmt::format("give --batch-size {}, and a multiple of that many samples",
                               parameter.shape.front()));
  }
}

Element Graph::element(ValueId value) const {
  const auto found = elements.find(value);
  return found == elements.end() ? Element() : found->second;
}

bool Graph::needs_loss_scale() const {
  return std::ranges::count(nodes, Precision::fp16, &Node::precision) > 0;
}

int64_t Graph::weight_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    if (!parameter.part) count += element_count(parameter.shape);
  }
  return count;
}

int64_t Graph::sample_bytes(ValueId value) const {
  return element_count(values[value]) * element(value).bytes;
}

std::vector<ParameterId> Graph::parts_of(ParameterId id) const {
  std::vector<ParameterId> parts;
  for (ParameterId other = id; other < std::ssize(parameters); ++other) {
    if (parameters[other].part && parameters[other].part->whole == id) parts.push_back(other);
  }
  return parts.empty() ? std::vector{id} : parts;
}

Shape Graph::shape_at(ValueId value, int64_t length) const {
  Shape shape = values[value];
  if (length > 0 && sequences.values.contains(value))
    shape.front() = shape.front() * length / sequences.most_steps;
  return shape;
}

}  // namespace abreast::engine
