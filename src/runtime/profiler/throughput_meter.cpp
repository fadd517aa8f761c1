#include "runtime/profiler/throughput_meter.h"

#include <algorithm>

namespace abreast::engine {

void ThroughputMeter::count_step(int64_t size, double seconds) {
  if (++steps_ == 2) std::tie(timed_samples_, timed_seconds_) = std::pair(0, 0);
  timed_samples_ += size;
  timed_seconds_ += seconds;
  // The watchdog gets the median of three, which neither a pause nor a short batch can move.
  if (steps_ == 1) recent_seconds_.fill(seconds);
  recent_seconds_[steps_ % 3] = seconds;
  const auto [low, high] = std::minmax(recent_seconds_[0], recent_seconds_[1]);
  worker_.heartbeat.set_step_seconds(std::clamp(recent_seconds_[2], low, high));
  if (steps_ == 1 && worker_.traced_steps > 0) timeline_.emplace(worker_);
  if (steps_ > worker_.traced_steps) end_timeline();
}

void ThroughputMeter::end_timeline() {
  if (!timeline_ || steps_ < 2) return;
  timeline_->tell();
  timeline_.reset();
}

bool ThroughputMeter::is_usage_due() {
  if (seconds_since(last_usage_) < 3) return false;
  last_usage_ = now();
  return true;
}

bool ThroughputMeter::is_progress_due() {
  if (seconds_since(last_progress_) < 0.1) return false;
  last_progress_ = now();
  return true;
}

void ThroughputMeter::report(Progress progress) const {
  ProgressUpdate progress_update{worker_.step, rate()};
  progress_update.progress = std::move(progress);
  worker_.announce(progress_update);
}

}  // namespace abreast::engine
