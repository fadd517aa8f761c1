#include "apps/doctor/hardware_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/text.h"

namespace abreast::engine::doctor {

std::string islands(const std::vector<std::vector<bool>>& linked) {
  std::vector<size_t> island(linked.size());
  std::iota(island.begin(), island.end(), 0);
  for (size_t a = 0; a < linked.size(); ++a) {
    for (size_t b = 0; b < std::min(linked.size(), linked[a].size()); ++b) {
      const auto [kept, merged] = std::minmax({island[a], island[b]});
      if (linked[a][b]) std::ranges::replace(island, merged, kept);
    }
  }
  std::map<size_t, std::vector<size_t>> members;
  for (size_t gpu = 0; gpu < island.size(); ++gpu) members[island[gpu]].push_back(gpu);
  std::vector<std::string> parts;
  parts.reserve(members.size());
  for (const auto& [first, own] : members)
    parts.push_back(fmt::format("{{{}}}", fmt::join(own, ",")));
  return parts.size() < 2 ? "" : fmt::format("the GPUs within each of {}", fmt::join(parts, " "));
}

std::string count_alike(const std::vector<std::string>& names) {
  std::map<std::string, int> counts;
  for (const std::string& name : names) ++counts[name];
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [name, count] : counts) parts.push_back(fmt::format("{} x {}", count, name));
  return list_some(parts);
}

}  // namespace abreast::engine::doctor
