#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <array>
#include <chrono>
#include <deque>
#include <mutex>
#include <optional>

#include "core/job/worker_status.h"
#include "runtime/device/transfers.h"

namespace abreast::engine {

enum class Activity { uncounted, compute, wait, input };

// Divides a device's time among activities. On an accelerator the host runs ahead, so time is
// taken between events on the device's stream, and read only once they have passed.
class ActivityClock {
 public:
  explicit ActivityClock(c10::Device device) : device_(device) {}

  void switch_to(Activity activity);
  // Up to the last switch that the device has passed.
  double seconds(Activity activity);
  // Waits until it has passed them all.
  void catch_up();

  // What the device has yet to finish. Another thread may call this.
  Backlog backlog();

  // Counts some work as another activity, unless nothing is being counted, and returns its result.
  // backlog() knows of it either way.
  template <typename Work>
  auto during(Activity activity, const Work& work) {
    const Activity resumed = current_;
    const auto enter = [&](Activity next) {
      resumed == Activity::uncounted ? mark(next, resumed) : switch_to(next);
    };
    enter(activity);
    auto result = work();
    enter(resumed);
    return result;
  }

 private:
  struct Mark {
    c10::Event event;
    Activity begins;
    Activity counted_as;
  };

  void mark(Activity begins, Activity counted_as);
  void count_passed_marks();

  c10::Device device_;
  Activity current_ = Activity::uncounted;
  std::chrono::steady_clock::time_point since_;
  std::mutex mutex_;  // for changes to the marks
  std::deque<Mark> marks_;
  std::array<double, 4> seconds_{};
};

}  // namespace abreast::engine
