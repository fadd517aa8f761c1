#pragma once

// Plans a replica of a module on every device, with no profile of its speed. If memory is tight,
// the module is tried once for its activations, and the devices pool their memory.

#include "core/plan/request.h"
#include "runtime/profiler/hardware.h"
#include "train/model/model_spec.h"

namespace abreast::engine {

struct ReplicaPlan {
  Graph graph;
  Plan plan;
  // By device: 0 where there is no estimate. See CommittedPlan.
  std::vector<int64_t> planned_bytes;
  bool is_last_resort = false;  // if memory runs out, no other plan would do better
  std::string cost_of_host;     // in words, if anything waits in host memory
};

// All workers call it, with their memory limits in force. Throws Failure::memory if nothing fits.
ReplicaPlan plan_replicas(const Job& job, const ModelSpec& model, const PlanRequest& request,
                          const Hardware& hardware, Worker& worker);

}  // namespace abreast::engine
