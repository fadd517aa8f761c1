#pragma once

#include <optional>
#include <set>
#include <vector>

#include "agent/supervisor/worker_group.h"

namespace abreast::engine {

// This task is no longer the chief. It has found another, or has lost its majority.
class Deposed : public std::exception {
 public:
  explicit Deposed(std::optional<Welcome> welcome = {})
      : welcome_(std::make_shared<std::optional<Welcome>>(std::move(welcome))) {}

  const char* what() const noexcept override { return "this host has lost its majority"; }
  std::optional<Welcome> take_welcome() const { return std::move(*welcome_); }

 private:
  std::shared_ptr<std::optional<Welcome>> welcome_;
};

// Decides with which tasks each attempt is made, and whether this one may be their chief at all.
//
// A task that has lost its chief stands for the post, and meanwhile calls all the others. It yields
// to any that has a majority, or a lower rank. Since a task follows only one chief at a time, at
// most one can have a majority.
class Quorum {
 public:
  struct Settings {
    // Without it the job begins only with all, and may then shrink.
    std::optional<int> least_hosts;
    // Whether the user's options count on every device, so that a lost host is worth a long wait.
    bool needs_all_devices = false;
  };

  Quorum(WorkerGroup& group, Settings settings);

  // Waits for the tasks that the job expects, and says who is missing. Returns an event for any
  // that it gave up. It throws an Error if too few are left, or Deposed.
  std::vector<Event> gather();
  // Call it often during an attempt.
  void update();
  bool has_majority() const;
  // Whether a task has come that the last gathering went without.
  bool has_newcomer() const;

 private:
  std::vector<int> missing() const;
  void call_others(bool is_established);
  void refuse_near_misses(bool is_out_of_time) const;
  int hosts_present() const;
  Seconds patience() const;
  std::vector<Event> conclude(Seconds waited);

  WorkerGroup& group_;
  Agent& agent_;
  Settings settings_;
  Dialer rivals_;
  Dialer first_chief_;
  bool has_gathered_ = false;
  bool has_shrunk_ = false;  // it has gone on without a task that it waited for
};

}  // namespace abreast::engine
