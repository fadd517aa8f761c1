#include "core/plan/cost_table.h"

#include <algorithm>
#include <bit>

namespace abreast::engine {

CostTable::CostTable(const DeviceKind& kind, const std::vector<double>& bypass_bytes)
    : sizes_(kind.batch_sizes), at_sizes_(sizes_.size()) {
  for (size_t point = 0; point < sizes_.size(); ++point) {
    // More samples never cost less; if they seem to, that is noise.
    const auto rising = [&](const std::vector<double>& values) {
      return *std::max_element(values.begin(), values.begin() + point + 1);
    };
    auto& [sums, scratch] = at_sizes_[point];
    sums.resize(1);
    scratch.resize(1);
    for (size_t id = 0; id < kind.nodes.size(); ++id) {
      const NodeCost& node = kind.nodes[id];
      sums.push_back({sums.back().forward_seconds + rising(node.forward_seconds),
                      sums.back().backward_seconds + rising(node.backward_seconds),
                      sums.back().kept_bytes + rising(node.kept_bytes)});
      scratch[0].push_back(rising(node.scratch_bytes) +
                           bypass_bytes[id] * static_cast<double>(sizes_[point]));
    }
    for (size_t half = 1; 2 * half <= kind.nodes.size(); half *= 2) {
      std::vector<double> longer(scratch.back().size() - half);
      for (size_t i = 0; i < longer.size(); ++i) {
        longer[i] = std::max(scratch.back()[i], scratch.back()[i + half]);
      }
      scratch.push_back(std::move(longer));
    }
  }
}

CostTable::Cost CostTable::AtSize::of(Range nodes) const {
  const Cost& before = sums[nodes.begin];
  const Cost& after = sums[nodes.end];
  const auto level = std::bit_width(static_cast<uint64_t>(nodes.size())) - 1;
  return {after.forward_seconds - before.forward_seconds,
          after.backward_seconds - before.backward_seconds, after.kept_bytes - before.kept_bytes,
          std::max(scratch[level][nodes.begin], scratch[level][nodes.end - (1 << level)])};
}

CostTable::Cost CostTable::of(Range nodes, int64_t samples) const {
  if (samples == 0) return {};
  const size_t upper =
      std::lower_bound(sizes_.begin() + 1, sizes_.end() - 1, samples) - sizes_.begin();
  const double along = static_cast<double>(samples - sizes_[upper - 1]) /
                       static_cast<double>(sizes_[upper] - sizes_[upper - 1]);
  const Cost low = at_sizes_[upper - 1].of(nodes);
  const Cost high = at_sizes_[upper].of(nodes);
  const auto between = [&](double Cost::* field) {
    return std::max(0.0, low.*field + along * (high.*field - low.*field));
  };
  return {between(&Cost::forward_seconds), between(&Cost::backward_seconds),
          between(&Cost::kept_bytes), between(&Cost::scratch_bytes)};
}

}  // namespace abreast::engine
