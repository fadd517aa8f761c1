#include "runtime/device/activity_clock.h"

#include <c10/core/DeviceGuard.h>

namespace abreast::engine {

void ActivityClock::switch_to(Activity activity) {
  if (activity == current_) return;
  if (device_.is_cpu()) {
    const auto now = std::chrono::steady_clock::now();
    seconds_[static_cast<size_t>(current_)] += std::chrono::duration<double>(now - since_).count();
    since_ = now;
  }
  mark(activity, activity);
  current_ = activity;
}

void ActivityClock::mark(Activity begins, Activity counted_as) {
  if (device_.is_cpu()) return;
  c10::Event event = record_event(device_);
  const std::scoped_lock lock(mutex_);
  marks_.push_back({std::move(event), begins, counted_as});
  count_passed_marks();
}

void ActivityClock::count_passed_marks() {
  for (; marks_.size() > 1 && marks_[1].event.query(); marks_.pop_front()) {
    seconds_[static_cast<size_t>(marks_[0].counted_as)] +=
        marks_[0].event.elapsedTime(marks_[1].event) / 1000;
  }
}

Backlog ActivityClock::backlog() try {
  const c10::DeviceGuard bound(device_);
  const std::scoped_lock lock(mutex_);
  for (size_t i = 1; i < marks_.size(); ++i) {
    if (marks_[i].event.query()) continue;
    return marks_[i - 1].begins == Activity::wait ? Backlog::communication : Backlog::compute;
  }
  return Backlog::none;
} catch (const c10::Error&) {
  // A kernel's fault fails every later call, so the worker's own thread will report it.
  return Backlog::compute;
}

void ActivityClock::catch_up() {
  if (marks_.size() > 1 && !marks_.back().event.query()) marks_.back().event.synchronize();
}

double ActivityClock::seconds(Activity activity) {
  const std::scoped_lock lock(mutex_);
  count_passed_marks();
  return seconds_[static_cast<size_t>(activity)];
}

}  // namespace abreast::engine
