#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/job/deadlines.h"
#include "core/job/worker_status.h"

namespace abreast::engine {

struct Alarm {
  enum class Kind {
    frozen,
    stuck,
    link,      // everyone waits, and no worker is the cause
    mismatch,  // the workers disagree on what to call
  };

  Kind kind = Kind::stuck;
  std::vector<int> culprits;  // for a link, its two ends if they are known
  std::string message;        // a sentence about the first culprit, or about them all
};

// A time in which no worker has made progress, and some were not waiting for others.
struct Stall {
  Seconds length;
  std::vector<int> workers;  // those
  bool holds_up_others = false;
};

// Finds the cause of a hang from the workers' status. It keeps no time of its own, and judges a
// worker only up to its last sample, so a host that has gone quiet is not taken for a stuck one.
class Watchdog {
 public:
  Watchdog(std::vector<std::string> names, Deadlines deadlines, Seconds now);

  void observe(int worker, WorkerStatus status, Seconds now);
  // The worker has sent its last message, and is no longer expected to make progress.
  void retire(int worker, bool has_finished);
  // Something other than the workers has made progress, such as a checkpoint that is being written.
  void note_progress(Seconds now) { last_progress_ = now; }
  // Sets a deadline for any progress at all, as --timeout does.
  void set_stall_deadline(std::optional<Seconds> deadline) { stall_deadline_ = deadline; }

  const WorkerStatus& status(int worker) const { return watched_[worker].status; }
  // It raises an alarm only on evidence, since a worker that is slow may well be healthy.
  std::optional<Alarm> check() const;
  std::optional<Stall> stall() const;
  // Looks for two workers that made different collective calls with the same sequence number. That
  // explains any other failure.
  std::optional<Alarm> find_mismatch() const;

 private:
  struct Watched {
    WorkerStatus status;
    Seconds sampled;
    // Its time without a heartbeat, and the part of that in which it could have had one.
    Seconds silence{0};
    Seconds willful_silence{0};
    bool is_running = true;
    bool has_finished = false;
  };

  std::vector<int> running() const;
  std::vector<int> not_waiting() const;
  Seconds time_without_progress() const;
  std::optional<Alarm> find_frozen() const;
  bool holds_up(int laggard, int waiter) const;
  std::optional<Alarm> find_deadlock() const;
  Alarm explain_stall(Seconds length) const;

  std::vector<std::string> names_;
  Deadlines deadlines_;
  std::optional<Seconds> stall_deadline_;
  std::vector<Watched> watched_;
  Seconds last_progress_;
};

}  // namespace abreast::engine
