#pragma once

#include <array>
#include <chrono>

#include "runtime/profiler/timeline.h"

namespace abreast::engine {

// Times a worker's steps, for the report and for the watchdog.
class ThroughputMeter {
 public:
  using Time = std::chrono::steady_clock::time_point;

  explicit ThroughputMeter(Worker& worker) : worker_(worker) {}

  static Time now() { return std::chrono::steady_clock::now(); }
  static double seconds_since(Time start) {
    return std::chrono::duration<double>(now() - start).count();
  }

  // Returns the seconds since `start`, and moves that on to now.
  static double lap(Time& start) {
    const Time then = std::exchange(start, now());
    return std::chrono::duration<double>(start - then).count();
  }

  void count_step(int64_t size, double seconds);
  int64_t steps() const { return steps_; }
  // It is taken over the steps after the first, which pays for all that is set up lazily.
  double rate() const {
    return timed_samples_ == 0 ? 0 : static_cast<double>(timed_samples_) / timed_seconds_;
  }

  // It says so a few times a second.
  bool is_progress_due();
  void report(Progress progress) const;
  // And this every few seconds, since it makes the host wait for the device.
  bool is_usage_due();
  // Tells what it has of the timeline, which begins after the first step.
  void end_timeline();

 private:
  Worker& worker_;
  int64_t steps_ = 0;
  int64_t timed_samples_ = 0;
  double timed_seconds_ = 0;
  std::array<double, 3> recent_seconds_{};
  Time last_progress_;
  Time last_usage_ = now();
  std::optional<Timeline> timeline_;
};

}  // namespace abreast::engine
