#pragma once

#include <span>
#include <vector>

#include "core/plan/plan.h"

namespace abreast::engine {

// Moves shares towards the speeds that a run shows. Every worker runs one on the same figures, so
// all come to the same shares.
//
// A change must promise a large gain twice running, or a small one over many observations. A hiccup
// therefore moves nothing, and shares that are about right stay as they are.
class Balancer {
 public:
  // `busy_seconds`, by device: the time spent computing, over the same steps under `plan`.
  // Returns whether it changed the plan's shares.
  bool observe(std::span<const double> busy_seconds, Plan& plan);

  // Whether any share is free to move.
  static bool applies_to(const Plan& plan);

 private:
  std::vector<std::vector<double>> history_;  // under the present shares; each sums to 1
};

}  // namespace abreast::engine
