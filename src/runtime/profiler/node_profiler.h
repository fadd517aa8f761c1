#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/graph/graph.h"
#include "core/job/heartbeat.h"
#include "core/plan/plan.h"
#include "core/plan/profile.h"
#include "runtime/executor/operation.h"
#include "runtime/executor/parameter_store.h"
#include "runtime/memory/device_memory.h"

namespace abreast::engine {

// What is to be measured.
struct Workload {
  const Graph& graph;
  // Each of these two sets up some work, and returns a function that does it. The first is empty
  // for prediction, and the second is empty unless the job trains.
  std::function<std::function<void(const Tensors& outputs)>(const Step&)> prepare_loss;
  std::function<std::function<void()>(const ParameterStore&)> prepare_update;
  std::vector<int64_t> batch_sizes;  // ascending, from 1
  Heartbeat& heartbeat;
  // A user's code is timed as one part of a batch of this size, so that what it runs whole counts.
  int64_t whole_batch_size = 0;
  BatchNorm batch_norm = BatchNorm::global;
};

// Times and weighs each node on its own, on weights and inputs that it makes for the purpose. So it
// needs the memory of one node only, and touches nothing of the run. Sizes that would take too long
// or too much memory are extrapolated. A node that cannot run at all is given `memory_bytes`.
DeviceKind profile_nodes(const Workload& workload, c10::Device device, DeviceMemory& memory,
                         int64_t memory_bytes);

}  // namespace abreast::engine
