#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "core/plan/balancer.h"
#include "runtime/worker/worker.h"

namespace abreast::engine {

// Has the workers compare their speeds every so often during a run, and follow them.
class Rebalancing {
 public:
  // `names` are the devices', by id.
  Rebalancing(Worker& worker, Plan& plan, std::vector<std::string> names);

  // Every worker calls this after every step. Returns whether the shares have changed.
  bool after_step();

 private:
  // Returns whether that has changed anything.
  bool switch_stealing(double idle);

  Worker& worker_;
  Plan& plan_;
  std::vector<std::string> names_;
  Balancer balancer_;
  bool applies_;
  bool has_stolen_ = false;
  int64_t interval_ = 1;  // in steps, since the workers' clocks would not agree on one
  int64_t steps_left_ = 1;
  std::optional<std::pair<double, double>> last_;  // the clock's compute and total seconds
};

}  // namespace abreast::engine
