#pragma once

#include <optional>
#include <set>
#include <vector>

#include "agent/supervisor/worker_group.h"

namespace abreast::engine {

// Waits before each attempt for the tasks that the job expects, and says who is missing.
class Quorum {
 public:
  // Without `least_hosts` the job begins only with all, and may then shrink to the chief.
  Quorum(WorkerGroup& group, Console& console, std::optional<int> least_hosts);

  // Returns an event for each task that it gave up. Throws if too few are left.
  std::vector<Event> gather();
  // Whether a task has come that the last gathering went without.
  bool has_newcomer() const;

 private:
  std::vector<int> missing() const;
  void refuse_near_misses(bool is_out_of_time) const;
  int hosts_present() const;

  WorkerGroup& group_;
  Console& console_;
  std::optional<int> least_hosts_;
  std::set<int> given_up_;
  bool is_first_ = true;
};

}  // namespace abreast::engine
