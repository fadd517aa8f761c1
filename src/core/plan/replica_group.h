#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/plan/cost_model.h"

namespace abreast::engine {

// Devices that might be the replicas of one stage. Those that are alike are evaluated once, so a
// group of a thousand costs no more than a group of two.
class ReplicaGroup {
 public:
  ReplicaGroup(const CostModel& model, Group devices);

  const Group& devices() const { return devices_; }
  int64_t size() const { return std::ssize(devices_); }
  const Link& ring() const { return ring_; }
  double budget() const { return budget_; }  // the sum of the devices'

  // Whether it can take this many samples through a stage within its memory and this time.
  bool can_do(const Load& load, int64_t samples, double seconds) const;

  struct Shares {
    std::vector<Replica> replicas;
    double seconds = 0;
    bool fits = false;
  };
  // The shares with which the slowest replica finishes soonest. If none fit, even ones.
  Shares share_out(const Load& load, int64_t samples) const;

 private:
  struct Alike {
    int device;
    int64_t count;
  };

  bool can_take(int device, const Load& load, int64_t samples, double seconds) const;
  // The most that one device can take, up to `limit`; -1 if the weights alone do not fit.
  int64_t most(int device, const Load& load, int64_t limit, double seconds) const;
  std::vector<int64_t> balanced_shares(const Load& load, int64_t samples) const;
  std::optional<std::vector<int64_t>> pinned_shares(int64_t samples) const;

  const CostModel* model_;
  Group devices_;
  Link ring_;
  std::vector<Alike> classes_;
  std::vector<size_t> class_of_;
  double budget_ = 0;
};

}  // namespace abreast::engine
