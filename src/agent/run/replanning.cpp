#include "agent/run/replanning.h"

#include <cmath>

namespace abreast::engine {

void Replanning::adopt(const PlanReport& planned, Seconds setup, Seconds now) {
  const auto& [rewrites, plan, devices] = planned.committed.stored;
  const bool has_idle = plan.devices().size() < devices.size() && !planned.layout.is_pinned &&
                        !planned.committed.uses_all_cores;
  const Seconds wait = std::max(Seconds(30), 50 * setup) * std::exp2(tries_);
  next_try_ = has_idle ? std::optional(now + wait) : std::nullopt;
  has_handicapped_device_ = planned.has_handicapped_device;
  batch_size_ = static_cast<double>(plan.batch_size);
  first_step_.reset();
  best_rate_ = recent_rate_ = 0;
}

// An update has the mean rate of the attempt's steps, which leaves out validation.
void Replanning::observe(const ProgressUpdate& update) {
  constexpr double kWindowSeconds = 5;
  if (update.samples_per_second <= 0) return;
  if (!first_step_) std::tie(first_step_, last_) = std::pair(update.steps - 1, Reading());
  const auto steps = static_cast<double>(update.steps - *first_step_);
  const Reading reading{steps, steps * batch_size_ / update.samples_per_second};
  if (reading.seconds - last_.seconds < kWindowSeconds) return;
  recent_rate_ = (reading.steps - last_.steps) / (reading.seconds - last_.seconds);
  best_rate_ = std::max(best_rate_, recent_rate_);
  last_ = reading;
}

bool Replanning::is_due(Seconds now) const {
  return next_try_ && now >= *next_try_ &&
         (has_handicapped_device_ || recent_rate_ < 0.6 * best_rate_);
}

}  // namespace abreast::engine
