#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/plan/plan.h"

namespace abreast::engine {

// The work to plan, and the parts of the plan that the user has pinned.
struct PlanRequest {
  int64_t batch_size = 0;
  bool training = true;
  int optimizer_slots = 0;  // copies of the weights that the optimizer keeps
  bool can_steal = false;   // which needs built-in layers in training, and shared memory
  bool can_shard = true;    // which a user's own optimizer cannot
  int64_t label_bytes = 0;  // of one sample
  BatchNorm batch_norm = BatchNorm::global;
  bool overlap = false;  // whether the transport can reduce while the device computes

  int64_t micro_batch_size = 0;          // 0 to leave it open
  std::vector<double> shares;            // a weight for each device; empty to leave them open
  std::map<std::string, int> placement;  // a device for each layer that was placed
};

}  // namespace abreast::engine
