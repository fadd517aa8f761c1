#pragma once

#include <map>
#include <vector>

#include "core/graph/graph.h"
#include "core/plan/plan.h"

namespace abreast::engine {

// Parameters of one type that the same devices hold, side by side.
struct Bucket {
  std::vector<ParameterId> parameters;
  Group devices;
};

// A value that one stage makes and a later one reads. It goes straight there, past any stages in
// between, and its gradient comes straight back. The last stage reads the graph's outputs.
struct Edge {
  ValueId value = 0;
  int from = 0;
  int to = 0;

  bool operator==(const Edge&) const = default;
};

// The communication that follows from a plan's stages, whatever the batch and the shares.
struct CommPlan {
  std::vector<Edge> edges;
  std::vector<bool> reads_inputs;               // by stage
  std::vector<std::vector<ValueId>> last_uses;  // by node: what its stage needs no more after it

  // Trainable parameters, in the order in which their gradients become final. Every device reduces
  // in this order, never in the order in which things happen to finish. Each sharded parameter
  // has a bucket of its own at the end, which is neither early nor late: its pool reduces it.
  std::vector<Bucket> buckets;
  // The buckets to reduce as soon as a node has gone backward for the last time in a step.
  std::multimap<NodeId, int> early_buckets;
  std::vector<int> late_buckets;  // the rest
  std::vector<Bucket> statistics;
  std::vector<Bucket> frozen;

  // Every set of devices that needs a communicator, in the order in which to make them.
  std::vector<Group> groups;
};

CommPlan make_comm_plan(const Graph& graph, const Plan& plan);

}  // namespace abreast::engine
