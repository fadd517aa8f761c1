#include "train/loss/metric_accumulator.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "runtime/device/activity_clock.h"

namespace abreast::engine {

MetricAccumulator::MetricAccumulator(const Objective& objective, std::vector<double> totals)
    : metrics_(objective.metrics()), totals_(std::move(totals)) {
  totals_.resize(objective.sum_count());
}

void MetricAccumulator::add(int64_t step, const at::Tensor& sums_and_counts) {
  constexpr size_t kStepsAhead = 2;
  if (sums_and_counts.is_cpu()) {
    readings_.push_back({step, sums_and_counts, std::nullopt});
    sync();
    return;
  }
  const at::Tensor host =
      at::empty(sums_and_counts.sizes(), at::TensorOptions(at::kDouble).pinned_memory(true));
  host.copy_(sums_and_counts, /*non_blocking=*/true);
  readings_.push_back({step, host, record_event(sums_and_counts.device())});
  read_all_but(kStepsAhead);
}

void MetricAccumulator::sync() {
  read_all_but(0);
}

void MetricAccumulator::read_all_but(size_t count) {
  for (; readings_.size() > count; readings_.pop_front()) {
    const auto& [step, host, copied] = readings_.front();
    if (copied) copied->synchronize();
    const auto* values = host.const_data_ptr<double>();
    for (size_t i = 0; i < totals_.size(); ++i) totals_[i] += values[i];
    requests_.checkpoint |= values[totals_.size()] > 0;
    requests_.stop |= values[totals_.size() + 1] > 0;
    if (!bad_step_ && !std::isfinite(metrics_.front().read({values, totals_.size()})))
      bad_step_ = step;
  }
}

Scores MetricAccumulator::scores() const {
  Scores scores;
  for (const Metric& metric : metrics_) scores.emplace_back(metric.name, metric.read(totals_));
  return scores;
}

}  // namespace abreast::engine
