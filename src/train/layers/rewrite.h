#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "core/graph/graph.h"
#include "core/graph/rewrites.h"

namespace abreast::engine {

// The graph as it is profiled, planned and run. It computes the same, and its parameters keep their
// ids.
Graph rewritten(Graph graph, const Rewrites& rewrites);

// Into how many parts each layer that can be split must go, for none to need more than `most_bytes`
// when a trainable weight is held `copies` times.
std::map<std::string, int> splits_within(const Graph& graph, double most_bytes, int copies);

}  // namespace abreast::engine
