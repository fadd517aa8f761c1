#pragma once

#include "agent/cluster/launchers.h"
#include "agent/supervisor/event_loop.h"
#include "agent/supervisor/handshake.h"
#include "base/frames.h"
#include "core/report/console.h"

namespace abreast::engine {

// Finds the chief and shakes hands. The chief may start later, and its name may resolve later, so
// this tries again until the deadline; then it throws the last thing that stood in the way.
FrameStream join_chief(const Cluster& cluster, const Credentials& credentials, Seconds deadline,
                       EventLoop& event_loop, Console& console);

}  // namespace abreast::engine
