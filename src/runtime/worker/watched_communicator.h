#pragma once

#include <functional>
#include <memory>

#include "core/job/heartbeat.h"
#include "core/plan/plan.h"
#include "runtime/comm/communicator.h"
#include "runtime/device/activity_clock.h"

namespace abreast::engine {

struct Watch {
  Heartbeat& heartbeat;
  ActivityClock& clock;
  // It is called while a LinkError or Aborted is being handled, before the caller's stack unwinds.
  std::function<void()> on_interruption;
  bool mixes_devices = false;  // the group does
};

// Opens the communicator of these workers. Its calls, and the opening itself, go into the
// heartbeat, and the time in them counts as waiting. Each of a job's groups has another name.
std::unique_ptr<Communicator> watched(const std::function<std::unique_ptr<Communicator>()>& open,
                                      const std::string& name, const Group& members,
                                      const Watch& watch);

}  // namespace abreast::engine
