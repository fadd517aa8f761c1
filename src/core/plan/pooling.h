#pragma once

#include <cstdint>
#include <vector>

#include "base/shape.h"
#include "core/graph/graph.h"

namespace abreast::engine {

// Device ids, which are indices into the job's or the profile's list.
using Group = std::vector<int>;

// Where a parameter lies, with its gradient and its optimizer state. Each after the first is
// sharded, and takes less of a GPU's memory than the one before.
enum class Residence { whole, sharded, state_on_host, on_host };

// How the replicas of a module pool their memory. By default they do not.
struct Pooling {
  std::vector<Residence> residences;  // by parameter, or empty if all are whole
  // Each group holds one copy of the sharded parameters. The devices at the same place in their
  // groups hold the same elements, which are that place's fraction of each parameter.
  std::vector<Group> groups;
  std::vector<double> fractions;
  int64_t piece_bytes = 0;   // a larger table or matrix is used in pieces of this size
  int64_t window_bytes = 0;  // the most that is gathered ahead, or is being reduce-scattered
  int state_copies = 0;      // of each shard, to set aside for a user's optimizer
  std::vector<int> recomputed_blocks;  // by their numbers among the module's repeated blocks

  bool shards() const { return !residences.empty(); }
  Residence residence(ParameterId id) const { return shards() ? residences[id] : Residence::whole; }
  // Each place's elements of a sharded tensor.
  std::vector<Range> ranges(int64_t elements) const;
  const Group& group_of(int device) const;
  // The devices that hold the same elements as this one, itself included.
  Group replicas_of(int device) const;
  bool operator==(const Pooling&) const = default;
};

// Throws unless it is one for this graph on these devices.
void check_pooling(const Pooling& pooling, const Graph& graph, const Group& devices);

}  // namespace abreast::engine
