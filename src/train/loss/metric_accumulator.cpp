#include "train/loss/metric_accumulator.h"

#include <ATen/ops/stack.h>

#include <cmath>

namespace abreast::engine {

MetricAccumulator::MetricAccumulator(const Objective& objective, std::vector<double> totals)
    : metrics_(objective.metrics()), totals_(std::move(totals)), states_(objective.states()) {
  totals_.resize(objective.sum_count());
}

void MetricAccumulator::add(int64_t step, const at::Tensor& sums_and_counts) {
  push({step, Download(sums_and_counts)}, /*is_late=*/!sums_and_counts.is_cpu());
}

void MetricAccumulator::add_loss(int64_t step, const at::Tensor& value, const at::Tensor& count,
                                 int64_t samples) {
  const at::Tensor numbers =
      count.defined() ? at::stack({value.to(at::kDouble), count.to(value.device(), at::kDouble)})
                      : value;
  push({step, Download(numbers), samples}, /*is_late=*/!value.is_cpu());
}

// All workers read a step at the same point, whenever it arrives, since they may act on it.
void MetricAccumulator::push(Reading reading, bool is_late) {
  constexpr int64_t kStepsAhead = 2;
  readings_.push_back(std::move(reading));
  read_through(readings_.back().step - (is_late ? kStepsAhead : 0));
}

void MetricAccumulator::sync() {
  read_through(INT64_MAX);
}

std::span<const double> MetricAccumulator::states() {
  if (states_.empty()) return {};
  sync();
  return totals_;
}

void MetricAccumulator::read_through(int64_t step) {
  for (; !readings_.empty() && readings_.front().step <= step; readings_.pop_front())
    readings_.front().samples ? read_loss(readings_.front()) : read_sums(readings_.front());
}

void MetricAccumulator::read_sums(const Reading& reading) {
  const auto* values = reading.values.get().const_data_ptr<double>();
  for (size_t i = 0; i < totals_.size(); ++i) totals_[i] += values[i];
  for (const Range state : states_)
    std::copy(values + state.begin, values + state.end, totals_.begin() + state.begin);
  requests_.checkpoint |= values[totals_.size()] > 0;
  requests_.stop |= values[totals_.size() + 1] > 0;
  if (!bad_step_ && !std::isfinite(metrics_.front().read({values, totals_.size()})))
    bad_step_ = reading.step;
}

// It is a mean over the samples, or a total and its count.
void MetricAccumulator::read_loss(const Reading& reading) {
  const at::Tensor numbers = reading.values.get().to(at::kDouble);
  const auto* values = numbers.const_data_ptr<double>();
  const bool is_mean = numbers.numel() == 1;
  const double count = is_mean ? static_cast<double>(*reading.samples) : values[1];
  if (!std::isfinite(values[0])) {
    has_bad_loss_ = true;
    return;
  }
  totals_[0] += is_mean ? values[0] * count : values[0];
  totals_[1] += count;
}

Scores MetricAccumulator::scores() const {
  Scores scores;
  for (const Metric& metric : metrics_) {
    if (!metric.presence || totals_[*metric.presence] != 0)
      scores.emplace_back(metric.name, metric.read(totals_));
  }
  return scores;
}

}  // namespace abreast::engine
