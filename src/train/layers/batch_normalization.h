#pragma once

#include "core/graph/graph.h"

namespace abreast::engine {

// Has each batch normalisation apply the ReLU that follows it, in the same pass. The ReLU's node
// stays, with nothing to do, so that plans and placements mean what they did.
void fuse_rectifiers(Graph& graph);

// If the node is a BatchNormalization, it will use its moving statistics in training too.
void freeze_statistics(Graph& graph, Node& node);

}  // namespace abreast::engine
