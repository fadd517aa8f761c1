#pragma once

#include <string>
#include <vector>

#include "agent/cluster/node_resources.h"
#include "agent/supervisor/fault.h"
#include "base/clock.h"

namespace abreast::engine {

enum class RecoveryAction { give_up, restart, plan_more_tightly, drop_device, change_route };

// Decides what to do about each fault, from those before it. Faults are forgiven after an hour, so
// that a run of weeks is not ended by mishaps that have nothing to do with each other.
class Recovery {
 public:
  static constexpr int kStrikes = 3;  // a device's last

  explicit Recovery(int most_restarts) : most_restarts_(most_restarts) {}

  struct Situation {
    const std::vector<RankInfo>& ranks;
    bool has_another_route = false;
    bool route_has_worked = false;  // it passed the link test earlier in this run
    Seconds now;
  };
  RecoveryAction decide(const Fault& fault, const Situation& situation);

  // Whether the last give_up was only for the number of restarts.
  bool is_exhausted() const { return is_exhausted_; }

 private:
  struct Record {
    Cause cause;
    std::string device;  // its rank's key
    Seconds time;
  };

  bool would_repeat(const Fault& fault, const Record& record, const Situation& situation) const;

  int most_restarts_;
  int tighter_plans_ = 0;
  std::vector<Record> records_;
  bool is_exhausted_ = false;
};

}  // namespace abreast::engine
