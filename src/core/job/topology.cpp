#include "core/job/topology.h"

#include <algorithm>

namespace abreast::engine {

bool Topology::has_gpus() const {
  return std::ranges::any_of(ranks, [](const RankInfo& info) { return info.device.is_gpu(); });
}

std::vector<std::string> Topology::names() const {
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const RankInfo& info : ranks) {
    names.push_back((spans_hosts() ? hosts[info.host].name + "/" : "") + info.device.name());
  }
  return names;
}

}  // namespace abreast::engine
