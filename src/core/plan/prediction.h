#pragma once

#include <vector>

#include "core/plan/cost_model.h"
#include "core/plan/plan.h"

namespace abreast::engine {

struct Prediction {
  double step_seconds = 0;
  double link_seconds = 0;           // the part of that which goes in waiting on links
  std::vector<double> memory_bytes;  // by device; 0 if it is idle
  double overflow_bytes = 0;         // summed over the devices

  bool fits() const { return overflow_bytes == 0; }
  // A prediction is better if it is nearer to fitting, or else faster.
  bool beats(const Prediction& other) const {
    return overflow_bytes != other.overflow_bytes ? overflow_bytes < other.overflow_bytes
                                                  : step_seconds < other.step_seconds;
  }
};

// O(devices + replicas).
Prediction predict(const CostModel& model, const Plan& plan);

}  // namespace abreast::engine
