#pragma once

#include <memory>

#include "agent/supervisor/process.h"
#include "base/frames.h"
#include "core/job/heartbeat.h"
#include "core/job/messages.h"

namespace abreast::engine {

// The supervisor's hold on one worker's process.
struct LocalWorker {
  enum class State {
    working,
    aborted,   // it has been told so
    paused,    // in a collective, and may have a mark to offer
    saving,    // the state of that mark
    released,  // it is letting go of the attempt
    idle,
    killed,
  };

  int id = 0;
  std::string key;  // of its rank
  FrameStream channel;
  Heartbeat heartbeat;
  std::unique_ptr<Process> process;
  State state = State::working;
  std::optional<StepMark> mark;
  int64_t last_beats = 0;
  bool is_death_reported = false;

  void tell(const SupervisorMessage& order) { channel.send(encode(order)); }
  std::vector<WorkerMessage> receive();
  WorkerStatus sample();
  void kill();
};

}  // namespace abreast::engine
