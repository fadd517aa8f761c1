#include "train/layers/rewrite.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "train/layers/fusion.h"
#include "train/layers/rnn_stack.h"

namespace abreast::engine {
namespace {

class JoinColumns final : public Operation {
 public:
  explicit JoinColumns(Shape widths) : widths_(std::move(widths)) {}

  Tensors forward(Call& /*call*/, const Tensors& inputs) const override {
    return {at::cat(inputs, -1)};
  }
  Tensors backward(Call& /*call*/, const Tensors& output_gradients) const override {
    return output_gradients[0].split_with_sizes(widths_, -1);
  }

 private:
  Shape widths_;
};

// A constraint on a norm over the columns needs them all.
bool can_split(const Graph& graph, const Node& node) {
  const auto spans_columns = [&](ParameterId id) {
    const Parameter& parameter = graph.parameters[id];
    return std::ranges::count(parameter.constraint.axes, std::ssize(parameter.shape) - 1) > 0;
  };
  return node.operation->splits_by_columns() &&
         std::ranges::none_of(node.parameters, spans_columns);
}

// Each part reads the whole input and makes some of the output's columns, so the parts need
// nothing of each other, and an ordinary pipeline can put them on different devices.
void add_in_parts(Graph& graph, const Node& node, int count) {
  const Shape shape = graph.values[node.outputs.front()];
  if (count > shape.back()) {
    throw bad_input("'{}' has {} columns, too few for {} parts", node.name, shape.back(), count);
  }
  Node join{.name = node.name + "[all]", .layers = node.layers, .outputs = node.outputs};
  Shape widths;
  for (int index = 0; index < count; ++index) {
    const Range columns = even_part(shape.back(), count, index);
    Node part = node;
    part.name += fmt::format("[{}]", index);
    part.outputs.clear();
    for (ParameterId& id : part.parameters) {
      Parameter parameter = graph.parameters[id];
      parameter.name += fmt::format("[{}]", index);
      parameter.shape.back() = columns.size();
      parameter.part = {.whole = id, .columns = columns};
      id = graph.add_parameter(parameter);
    }
    Shape output = shape;
    output.back() = widths.emplace_back(columns.size());
    join.inputs.push_back(graph.add_node(part, {output}).front());
    if (graph.sequences.values.contains(node.outputs.front()))
      graph.sequences.values.insert(join.inputs.back());
  }
  join.operation = std::make_shared<JoinColumns>(widths);
  graph.nodes.push_back(join);
}

}  // namespace

Graph rewritten(Graph graph, const Rewrites& rewrites) {
  for (const Node& node : std::exchange(graph.nodes, {})) {
    const auto split = rewrites.splits.find(node.layers.front());
    if (split != rewrites.splits.end() && can_split(graph, node)) {
      add_in_parts(graph, node, split->second);
    } else {
      graph.nodes.push_back(node);
    }
  }
  fuse_rectifiers(graph);
  fuse_rnn_stacks(graph, rewrites.kept_apart);
  for (Node& node : graph.nodes) node.can_defer = node.operation->can_defer();
  return graph;
}

std::map<std::string, int> splits_within(const Graph& graph, double most_bytes, int copies) {
  constexpr double kMostParts = 256;
  std::map<std::string, int> splits;
  for (const Node& node : graph.nodes) {
    if (!can_split(graph, node)) continue;
    int64_t bytes = 0;
    for (const ParameterId id : node.parameters) {
      const Parameter& parameter = graph.parameters[id];
      bytes += parameter.bytes() * (parameter.role == Parameter::Role::trainable ? copies : 1);
    }
    const auto columns = static_cast<double>(graph.values[node.outputs.front()].back());
    const double parts =
        std::min({std::ceil(static_cast<double>(bytes) / most_bytes), columns, kMostParts});
    if (parts > 1) splits[node.layers.front()] = static_cast<int>(parts);
  }
  return splits;
}

}  // namespace abreast::engine
