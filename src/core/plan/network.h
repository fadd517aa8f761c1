#pragma once

#include <cstdint>
#include <vector>

#include "core/plan/plan.h"
#include "core/plan/profile.h"

namespace abreast::engine {

// A profile's links, and what traffic over them costs.
class Network {
 public:
  explicit Network(const Profile& profile);

  const Link& link(int a, int b) const { return links_[index_[a * count_ + b]]; }
  // The worst latency and the worst bandwidth around a ring through the devices in this order.
  Link ring(const Group& devices) const;

  double transfer_seconds(int from, int to, double bytes) const;
  double all_reduce_seconds(const Link& ring, int64_t devices, double bytes) const;

 private:
  size_t count_;
  std::vector<Link> links_;
  std::vector<uint32_t> index_;
  double latency_factor_;
  double time_factor_;
};

}  // namespace abreast::engine
