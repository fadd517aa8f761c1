#pragma once

#include <string>

#include "agent/supervisor/agent.h"

namespace abreast::engine {

// Warns of work on a disk that does not get on. It gives up only after the user's --timeout.
class DiskWatch {
 public:
  DiskWatch(Agent& agent, std::string what) : agent_(agent), what_(std::move(what)) {}

  void observe(bool has_moved);

 private:
  static constexpr Seconds kFirstWarning{20};

  Agent& agent_;
  std::string what_;
  Seconds last_progress_ = agent_.event_loop.now();
  Seconds next_warning_ = kFirstWarning;
};

}  // namespace abreast::engine
