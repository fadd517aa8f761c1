#pragma once

#include <c10/core/Event.h>

#include <chrono>
#include <optional>

#include "runtime/worker/worker.h"

namespace abreast::engine {

// Notes what a worker's heartbeat says, from now until it is told. An accelerator's times are those
// of its own stream, and not of the host, which runs ahead.
class Timeline {
 public:
  explicit Timeline(Worker& worker);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline() { worker_.heartbeat.observe({}); }

  // This waits for the device.
  void tell();

 private:
  struct Mark {
    PhaseInfo phase_info;
    std::chrono::steady_clock::time_point time;
    std::optional<c10::Event> event;
  };

  void mark(const PhaseInfo& phase_info);

  Worker& worker_;
  std::vector<Mark> marks_;
};

}  // namespace abreast::engine
