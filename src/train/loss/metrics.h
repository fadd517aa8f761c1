#pragma once

#include <cmath>
#include <span>

#include "train/loss/losses.h"

namespace abreast::engine {

// A score that follows from sums, and so is exact however the samples are shared.
struct MetricRule {
  std::string name;
  Labels labels = Labels::any;
  bool is_better_higher = true;
  std::optional<int64_t> ignored_class;
  bool sees_whole_batch = false;
  int64_t size = 2;
  // That many float64 sums. There is a weight for each position, unless they are undefined.
  std::function<at::Tensor(const Estimate&, const at::Tensor& labels, const at::Tensor& weights)>
      sums;
  std::function<double(std::span<const double> sums)> result;
  // A user's metric may have this in place of `sums`. It takes a state of that many numbers, which
  // is empty or all zero at first, on through one whole batch.
  std::function<at::Tensor(std::span<const double> state, const at::Tensor& labels,
                           const at::Tensor& output, const at::Tensor& weights)>
      advance;
};

// From Keras' record of a metric, its rule if the user wrote it and it keeps a state.
using StatefulMetrics = std::function<std::optional<MetricRule>(const Settings&)>;

// The shapes, of one sample, decide what "accuracy" means.
MetricRule read_metric(Settings settings, const Shape& output, const Shape& labels,
                       const UserCriteria& own = {});

// As Keras divides: by 0, the result is 0.
inline double ratio(double numerator, double denominator) {
  return denominator == 0 && std::isfinite(numerator) ? 0 : numerator / denominator;
}

}  // namespace abreast::engine
