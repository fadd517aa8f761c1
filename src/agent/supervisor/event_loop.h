#pragma once

#include <poll.h>

#include <vector>

#include "agent/supervisor/signals.h"
#include "base/clock.h"

namespace abreast::engine {

// The one place where a supervisor sleeps. It wakes often, so that its clock can tell sleep from
// suspension.
class EventLoop {
 public:
  // Sleeps until a signal, an event on one of these descriptors, or the next tick.
  void wait(std::vector<pollfd> interests = {}) {
    interests.push_back({.fd = signals_.descriptor(), .events = POLLIN});
    poll(interests.data(), interests.size(), /*milliseconds=*/125);
    signals_.drain();
    clock_.now();
  }

  Seconds now() { return clock_.now(); }
  std::optional<int> stop_request() const { return signals_.stop_request(); }
  void throw_if_interrupted() const {
    if (const std::optional<int> signal = stop_request()) throw Interrupted(*signal);
  }

 private:
  SignalWatch signals_;
  WakeClock clock_;
};

}  // namespace abreast::engine
