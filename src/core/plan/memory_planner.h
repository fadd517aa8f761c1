#pragma once

// Decides how the replicas of a module share out its memory. It does the least that fits, and
// turns to each of these only when all of those before it are not enough:
//
//   1. sharding parameters with their gradients and optimizer state, the largest trainable first;
//   2. recomputing repeated blocks;
//   3. keeping optimizer state in host memory;
//   4. keeping parameters and gradients there too.

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "core/plan/pooling.h"

namespace abreast::engine {

// What one device's share of a batch takes, beside the weights and their state.
struct Activations {
  int64_t peak_bytes = 0;  // with every block recomputed
  // What each block adds to that if it is not. It is 0 for one that cannot be recomputed.
  std::vector<int64_t> block_bytes;
};

struct MemoryRequest {
  struct Device {
    std::string host;
    int64_t bytes = 0;                  // for tensors
    std::optional<int64_t> host_bytes;  // for a GPU, its part of its host's memory
    Activations activations;
  };
  std::vector<Device> devices;  // by id, and host by host
  bool training = true;
  // Both are multiples of a weight: what the optimizer keeps, and what it needs while it updates.
  int state_copies = 0;
  int scratch_copies = 0;
  bool has_user_optimizer = true;  // only its state can wait on the host without the parameters
  bool has_tied_pieces = false;    // a weight that is used in pieces is used more than once
  bool shards_all = false;
  bool recomputes_all = false;

  int64_t piece_bytes() const;
  int64_t window_bytes() const;
};

struct MemoryPlan {
  Pooling pooling;
  std::vector<int64_t> peak_bytes;        // by device
  std::vector<int64_t> activation_bytes;  // the part of that which grows with its share
  int64_t host_traffic_bytes = 0;         // in a step, between the busiest GPU and its host
};

// A pure function. O(parameters * log(parameters)).
std::optional<MemoryPlan> plan_memory(const Graph& graph, const MemoryRequest& request);

// The error for a request that has no plan, with the sums.
Error memory_shortfall(const Graph& graph, const MemoryRequest& request);

}  // namespace abreast::engine
