#pragma once

#include <optional>

#include "base/clock.h"
#include "core/job/messages.h"

namespace abreast::engine {

// Says when to measure the devices again, because one that the plan left idle might now pay. That
// is so if it was slow or full when it was measured, or if training has slowed down. Each try costs
// a restart, so tries are far apart, and grow further apart.
class Replanning {
 public:
  // `setup` is the time that the attempt took to come to this plan.
  void adopt(const PlanReport& planned, Seconds setup, Seconds now);
  void observe(const ProgressUpdate& update);
  bool is_due(Seconds now) const;
  void note_try() { ++tries_; }

 private:
  struct Reading {
    double steps = 0;
    double seconds = 0;  // in those steps
  };

  std::optional<Seconds> next_try_;  // nothing if no device is idle
  bool has_handicapped_device_ = false;
  int tries_ = 0;
  double batch_size_ = 0;
  std::optional<int64_t> first_step_;
  Reading last_;
  double best_rate_ = 0;
  double recent_rate_ = 0;
};

}  // namespace abreast::engine
