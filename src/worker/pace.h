#pragma once

#include <array>
#include <chrono>

#include "worker/timeline.h"

namespace abreast {

// Times a worker's steps, for the report and for the watchdog.
class Pace {
 public:
  using Time = std::chrono::steady_clock::time_point;

  explicit Pace(Worker& worker) : worker_(worker) {}

  static Time now() { return std::chrono::steady_clock::now(); }
  static double seconds_since(Time start) {
    return std::chrono::duration<double>(now() - start).count();
  }

  void count_step(int64_t size, double seconds);
  int64_t steps() const { return steps_; }
  // It is taken over the steps after the first, which pays for all that is set up lazily.
  double rate() const {
    return timed_samples_ == 0 ? 0 : static_cast<double>(timed_samples_) / timed_seconds_;
  }

  // It says so a few times a second.
  bool is_news_due();
  void tell(Progress progress) const;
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
  Time last_news_;
  Time last_usage_ = now();
  std::optional<Timeline> timeline_;
};

}  // namespace abreast
