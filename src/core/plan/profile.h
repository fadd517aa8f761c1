#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "core/graph/rewrites.h"

namespace abreast::engine {

// One node on one kind of device, at each of that kind's batch sizes.
struct NodeCost {
  std::vector<double> forward_seconds;
  std::vector<double> backward_seconds;
  // From its forward pass to its backward pass: what it saves, and its outputs if anyone saves
  // them.
  std::vector<double> kept_bytes;
  // On top of all that is kept, while either pass runs.
  std::vector<double> scratch_bytes;
};

struct DeviceKind {
  std::string name;
  std::vector<int64_t> batch_sizes;  // ascending, and at least two
  std::vector<NodeCost> nodes;       // the graph's, and then the loss
  double step_seconds = 0;           // what a step costs whatever it holds
  double update_seconds_per_weight = 0;
};

struct ProfiledDevice {
  std::string name;
  std::string host;
  int kind = 0;
  double speed = 1;  // relative to its kind: 0.5 for a core that is shared with one other
  int64_t memory_bytes = 0;
  bool is_all_cores = false;  // one worker on the cores of all the other devices, instead of them
};

struct Link {
  double latency_seconds = 0;
  double bytes_per_second = 0;  // each way
};

// All that the planner knows of the hardware.
struct Profile {
  Rewrites rewrites;
  std::vector<DeviceKind> kinds;
  std::vector<ProfiledDevice> devices;
  Link within_host;
  Link between_hosts;
  std::map<std::pair<int, int>, Link> pairs;  // where they differ from those two; lower id first
  // How a collective compares with a ring of transfers over these links.
  double collective_latency_factor = 1;
  double collective_time_factor = 1;
};

bool has_several_hosts(const Profile& profile);
// By id. Each has its host in front if there are several.
std::vector<std::string> device_names(const Profile& profile);

// What tensors may take of a memory limit. The rest is for what no allocator sees: a BLAS's
// scratch, and pages or blocks that are only partly used.
constexpr int64_t tensor_budget(int64_t limit) {
  return limit - std::min<int64_t>(limit / 16, int64_t{512} << 20);
}

}  // namespace abreast::engine
