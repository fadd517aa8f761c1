#include "core/plan/pooling.h"

#include <algorithm>

#include "base/error.h"
#include "core/plan/plan.h"

namespace abreast::engine {

std::vector<Range> Pooling::ranges(int64_t elements) const {
  constexpr int64_t kUnit = 16;  // so that every shard begins at a whole SIMD vector
  std::vector<Range> ranges;
  int64_t next = 0;
  for (const int64_t units : apportion(divide_up(elements, kUnit), fractions)) {
    ranges.push_back({next, std::min(elements, next + units * kUnit)});
    next = ranges.back().end;
  }
  return ranges;
}

const Group& Pooling::group_of(int device) const {
  return *std::ranges::find_if(
      groups, [&](const Group& group) { return std::ranges::binary_search(group, device); });
}

Group Pooling::replicas_of(int device) const {
  Group replicas;
  for (const Group& group : groups) replicas.push_back(group[rank_in(group_of(device), device)]);
  return replicas;
}

void check_pooling(const Pooling& pooling, const Graph& graph, const Group& devices) {
  if (!pooling.shards()) return;
  if (pooling.residences.size() != graph.parameters.size()) {
    throw bad_input("it has residences for {} parameters, and the model has {}",
                    pooling.residences.size(), graph.parameters.size());
  }
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    if (graph.parameters[id].is_buffer && pooling.residence(id) != Residence::whole)
      throw bad_input("{} is a buffer, which cannot be sharded", graph.parameters[id].name);
  }
  Group members;
  for (const Group& group : pooling.groups) {
    if (group.size() != pooling.fractions.size())
      throw bad_input("each group must have a device for each fraction");
    members.insert(members.end(), group.begin(), group.end());
  }
  if (members != devices) throw bad_input("the groups must list the plan's devices in order");
  if (std::ranges::max(pooling.fractions) <= 0) throw bad_input("every fraction is 0");
}

}  // namespace abreast::engine
