#include "core/plan/network.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace abreast::engine {

Network::Network(const Profile& profile)
    : count_(profile.devices.size()),
      links_{profile.within_host, profile.between_hosts},
      index_(count_ * count_),
      latency_factor_(profile.collective_latency_factor),
      time_factor_(profile.collective_time_factor) {
  std::map<std::string, size_t> numbers;
  std::vector<size_t> hosts;
  hosts.reserve(count_);
  for (const ProfiledDevice& device : profile.devices) {
    hosts.push_back(numbers.emplace(device.host, numbers.size()).first->second);
  }
  for (size_t a = 0; a < count_; ++a) {
    for (size_t b = 0; b < count_; ++b) index_[a * count_ + b] = hosts[a] == hosts[b] ? 0 : 1;
  }
  for (const auto& [pair, link] : profile.pairs) {
    index_[pair.first * count_ + pair.second] = links_.size();
    index_[pair.second * count_ + pair.first] = links_.size();
    links_.push_back(link);
  }
}

Link Network::ring(const Group& devices) const {
  Link worst{.bytes_per_second = INFINITY};
  for (size_t i = 0; devices.size() > 1 && i < devices.size(); ++i) {
    const Link& next = link(devices[i], devices[i + 1 == devices.size() ? 0 : i + 1]);
    worst.latency_seconds = std::max(worst.latency_seconds, next.latency_seconds);
    worst.bytes_per_second = std::min(worst.bytes_per_second, next.bytes_per_second);
  }
  return worst;
}

double Network::transfer_seconds(int from, int to, double bytes) const {
  if (from == to || bytes == 0) return 0;
  return link(from, to).latency_seconds + bytes / link(from, to).bytes_per_second;
}

// A ring's traffic and a tree's latency, since NCCL and Gloo pick whichever suits the size
// (Thakur, Rabenseifner and Gropp, 2005).
double Network::all_reduce_seconds(const Link& ring, int64_t devices, double bytes) const {
  const auto depth = static_cast<double>(std::bit_width(static_cast<uint64_t>(devices - 1)));
  const double traffic = 2 * bytes * (1 - 1 / static_cast<double>(devices));
  return latency_factor_ * 2 * depth * ring.latency_seconds +
         time_factor_ * traffic / ring.bytes_per_second;
}

}  // namespace abreast::engine
