#pragma once

#include "core/graph/graph.h"

namespace abreast::engine {

// Whether it is a BatchNormalization that could apply a ReLU in the same pass.
bool can_take_rectifier(const Node& node);
// Has such a node do so, perhaps after adding a residual. Returns whether it could.
bool take_rectifier(Node& node, double leak, std::optional<ValueId> residual);

// If the node is a BatchNormalization, it will use its moving statistics in training too.
void freeze_statistics(Graph& graph, Node& node);

}  // namespace abreast::engine
