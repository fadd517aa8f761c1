#include "core/plan/replica_group.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace abreast::engine {

ReplicaGroup::ReplicaGroup(const CostModel& model, Group devices)
    : model_(&model), devices_(std::move(devices)), ring_(model.network().ring(devices_)) {
  const auto traits = [&](int device) {
    const ProfiledDevice& which = model.profile().devices[device];
    return std::tuple(which.kind, which.speed, which.memory_bytes);
  };
  for (const int device : devices_) {
    auto alike = std::ranges::find(classes_, traits(device),
                                   [&](const Alike& known) { return traits(known.device); });
    if (alike == classes_.end()) alike = classes_.insert(alike, {device, 0});
    ++alike->count;
    class_of_.push_back(alike - classes_.begin());
    budget_ += model.budget(device);
  }
}

bool ReplicaGroup::can_take(int device, const Load& load, int64_t samples, double seconds) const {
  return (std::isinf(seconds) || model_->seconds(device, load, samples) <= seconds) &&
         model_->footprint(device, load, samples).total() <= model_->budget(device);
}

int64_t ReplicaGroup::most(int device, const Load& load, int64_t limit, double seconds) const {
  if (can_take(device, load, limit, seconds)) return limit;
  return last_that(0, limit - 1, [&](int64_t n) { return can_take(device, load, n, seconds); });
}

std::optional<std::vector<int64_t>> ReplicaGroup::pinned_shares(int64_t samples) const {
  const std::vector<double>& all = model_->request().shares;
  if (all.empty()) return std::nullopt;
  std::vector<double> weights(devices_.size());
  std::ranges::transform(devices_, weights.begin(), [&](int device) { return all[device]; });
  return apportion(samples, weights);
}

bool ReplicaGroup::can_do(const Load& load, int64_t samples, double seconds) const {
  if (const auto pinned = pinned_shares(samples)) {
    return std::ranges::equal(devices_, *pinned, [&](int device, int64_t share) {
      return can_take(device, load, share, seconds);
    });
  }
  if (classes_.size() == 1) return can_take(devices_[0], load, divide_up(samples, size()), seconds);
  int64_t total = 0;
  for (const auto& [device, count] : classes_) {
    const int64_t each = most(device, load, samples, seconds);
    if (each < 0) return false;
    total += count * each;
  }
  return total >= samples;
}

// Finds the least time in which the group can take the samples. Each device gets what it can do in
// slightly less, and the samples that are left go to those that can do more in exactly that time.
std::vector<int64_t> ReplicaGroup::balanced_shares(const Load& load, int64_t samples) const {
  double too_short = 0;
  double enough = 0;
  for (const Alike& alike : classes_) {
    enough = std::max(enough, model_->seconds(alike.device, load, samples));
  }
  for (int round = 0; round < 40 && enough - too_short > 1e-4 * enough; ++round) {
    const double middle = (too_short + enough) / 2;
    (can_do(load, samples, middle) ? enough : too_short) = middle;
  }
  std::vector<std::pair<int64_t, int64_t>> bounds;
  bounds.reserve(classes_.size());
  int64_t left = samples;
  for (const auto& [device, count] : classes_) {
    bounds.emplace_back(too_short == 0 ? 0 : most(device, load, samples, too_short),
                        most(device, load, samples, enough));
    left -= count * bounds.back().first;
  }
  std::vector<int64_t> shares;
  for (const size_t index : class_of_) {
    const auto [least, greatest] = bounds[index];
    const int64_t more = std::min(left, greatest - least);
    shares.push_back(least + more);
    left -= more;
  }
  return shares;
}

ReplicaGroup::Shares ReplicaGroup::share_out(const Load& load, int64_t samples) const {
  Shares sharing{.fits = can_do(load, samples, INFINITY)};
  const auto pinned = pinned_shares(samples);
  std::vector<int64_t> shares;
  if (pinned) {
    shares = *pinned;
  } else if (sharing.fits && classes_.size() > 1) {
    shares = balanced_shares(load, samples);
  } else {
    for (int64_t i = 0; i < size(); ++i)
      shares.push_back(samples / size() + (i < samples % size() ? 1 : 0));
  }
  std::vector<int64_t> largest(classes_.size());
  sharing.replicas.reserve(devices_.size());
  for (size_t i = 0; i < devices_.size(); ++i) {
    sharing.replicas.push_back({.device = devices_[i], .share = shares[i]});
    largest[class_of_[i]] = std::max(largest[class_of_[i]], shares[i]);
  }
  for (size_t i = 0; i < classes_.size(); ++i) {
    sharing.seconds =
        std::max(sharing.seconds, model_->seconds(classes_[i].device, load, largest[i]));
  }
  return sharing;
}

}  // namespace abreast::engine
