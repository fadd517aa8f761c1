#pragma once

#include "agent/cluster/launchers.h"
#include "agent/supervisor/handshake.h"
#include "agent/supervisor/local_worker_group.h"
#include "core/job/deadlines.h"
#include "core/report/console.h"

namespace abreast::engine {

// All that one task brings to its job.
struct NodeContext {
  Cluster cluster;
  Credentials credentials;
  NodeResources resources;
  WorkerSpec worker_spec;
  Deadlines deadlines;
};

// Runs a task other than the chief. It starts workers as it is told, and relays their events. If it
// loses the chief it ends them, and tries to join again. Returns when the job has finished, and
// otherwise throws the chief's error.
void follow(const NodeContext& node, EventLoop& event_loop, Console& console);

}  // namespace abreast::engine
