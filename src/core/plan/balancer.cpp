#include "core/plan/balancer.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace abreast::engine {
namespace {

constexpr double kLargeGain = 1.12;
constexpr double kSmallGain = 1.03;
constexpr size_t kMany = 6;

bool is_free(const Stage& stage) {
  return std::ranges::all_of(stage.replicas,
                             [](const Replica& replica) { return replica.most > 0; });
}

// Each keeps at least one sample, or its speed could never be seen again.
std::vector<Replica> by_speed(const Stage& stage, std::span<const double> busy_seconds) {
  std::vector<Replica> replicas = stage.replicas;
  std::vector<double> rates;
  int64_t left = 0;
  for (Replica& replica : replicas) {
    rates.push_back(static_cast<double>(replica.share) /
                    std::max(busy_seconds[replica.device], 1e-9));
    left += std::exchange(replica.share, 1) - 1;
  }
  // The samples that a replica has no room for are divided again among those that have room.
  while (left > 0) {
    const std::vector<int64_t> parts = apportion(left, rates);
    for (size_t i = 0; i < replicas.size(); ++i) {
      const int64_t taken = std::min(parts[i], replicas[i].most - replicas[i].share);
      replicas[i].share += taken;
      left -= taken;
      if (replicas[i].share == replicas[i].most) rates[i] = 0;
    }
  }
  return replicas;
}

double gain(const Stage& stage, const std::vector<Replica>& proposed,
            std::span<const double> busy_seconds) {
  double before = 0;
  double after = 0;
  for (size_t i = 0; i < proposed.size(); ++i) {
    const double seconds = busy_seconds[proposed[i].device];
    before = std::max(before, seconds);
    after = std::max(after, seconds * static_cast<double>(proposed[i].share) /
                                static_cast<double>(stage.replicas[i].share));
  }
  return before / after;
}

std::vector<double> medians(const std::vector<std::vector<double>>& rows) {
  std::vector<double> result;
  for (size_t device = 0; device < rows.front().size(); ++device) {
    std::vector<double> column(rows.size());
    std::ranges::transform(rows, column.begin(), [&](const auto& row) { return row[device]; });
    std::ranges::sort(column);
    result.push_back((column[(rows.size() - 1) / 2] + column[rows.size() / 2]) / 2);
  }
  return result;
}

}  // namespace

bool Balancer::applies_to(const Plan& plan) {
  return std::ranges::any_of(plan.stages, is_free);
}

bool Balancer::observe(std::span<const double> busy_seconds, Plan& plan) {
  const double total = std::accumulate(busy_seconds.begin(), busy_seconds.end(), 1e-12);
  std::vector<double>& latest = history_.emplace_back(busy_seconds.begin(), busy_seconds.end());
  for (double& seconds : latest) seconds /= total;
  if (history_.size() < 2) return false;
  const std::vector<double>& earlier = history_[history_.size() - 2];
  const std::vector<double> usual = medians(history_);

  bool changed = false;
  for (Stage& stage : plan.stages) {
    if (!is_free(stage)) continue;
    // A sudden change may have begun part of the way through the earlier steps, so the latest
    // alone set the shares.
    std::vector<Replica> proposed = by_speed(stage, latest);
    if (std::min(gain(stage, proposed, latest), gain(stage, proposed, earlier)) < kLargeGain) {
      proposed = by_speed(stage, usual);
      if (history_.size() < kMany || gain(stage, proposed, usual) < kSmallGain) continue;
    }
    stage.replicas = proposed;
    changed = true;
  }
  if (changed || history_.size() == kMany) history_.clear();
  return changed;
}

}  // namespace abreast::engine
