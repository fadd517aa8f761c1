#pragma once

#include <algorithm>
#include <optional>

#include "base/clock.h"

namespace abreast::engine {

// Every deadline of a job. docs/reliability.md lists them.
struct Deadlines {
  std::optional<Seconds> timeout;     // --timeout, which replaces them all
  std::optional<Seconds> host_grace;  // --wait-for-hosts, which replaces the last three

  // The longest wait for a heartbeat. A worker that the kernel cannot run, as on a host that is
  // overloaded or swapping, gets longer.
  Seconds heartbeat() const { return timeout.value_or(Seconds(2)); }
  Seconds starvation() const { return timeout.value_or(Seconds(60)); }
  // The longest wait for a message from another host.
  Seconds silence() const { return timeout.value_or(Seconds(8)); }
  // The longest that all workers may wait for each other with no bytes moving. Setting up may
  // include a driver's start. Without --timeout, a worker that does not wait has no deadline.
  Seconds stall(double step_seconds = 0) const {
    return timeout.value_or(Seconds(step_seconds > 0 ? std::max(25.0, 9 * step_seconds) : 300));
  }
  Seconds link_test(bool on_gpus) const { return timeout.value_or(Seconds(on_gpus ? 60 : 10)); }
  // The longest wait for a killed worker to exit.
  Seconds death() const { return std::min(timeout.value_or(Seconds(10)), Seconds(60)); }

  Seconds first_arrival() const { return host_grace.value_or(timeout.value_or(Seconds(600))); }
  Seconds return_of_host() const { return host_grace.value_or(timeout.value_or(Seconds(60))); }
  // The same, for a host that the job can do without.
  Seconds return_of_spare_host() const { return host_grace.value_or(timeout.value_or(Seconds(5))); }
};

}  // namespace abreast::engine
