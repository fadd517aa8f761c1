#include "runtime/comm/sync_batch_norm.h"

#include <ATen/ops/batch_norm_gather_stats_with_counts.h>
#include <ATen/ops/batch_norm_stats.h>
#include <ATen/ops/cat.h>

#include "runtime/device/transfers.h"

namespace abreast::engine {
namespace {

// The kernel divides by the count so far, which for a first rank without rows would be 0.
constexpr double kCountOfNothing = 1e-20;

}  // namespace

at::Tensor statistics_message(const at::Tensor& rows, double epsilon) {
  const at::TensorOptions options = statistic_options(rows);
  const int64_t channels = rows.size(1);
  if (rows.numel() == 0) {
    return at::cat({device_constant(0, options).expand({channels}),
                    device_constant(1, options).expand({channels}),
                    device_constant(kCountOfNothing, options)});
  }
  const auto [mean, inverse_deviation] = at::batch_norm_stats(rows, epsilon);
  const int64_t count = rows.numel() / channels;
  return at::cat({mean, inverse_deviation, device_constant(static_cast<double>(count), options)});
}

BatchStatistics merge_statistics(const at::Tensor& messages, double epsilon,
                                 const RunningStatistics& running) {
  const int64_t channels = messages.size(1) / 2;
  const at::Tensor means = messages.narrow(1, 0, channels);
  const at::Tensor inverses = messages.narrow(1, channels, channels);
  const at::Tensor counts = messages.select(1, 2 * channels);
  if (messages.size(0) == 1 && !running.mean.defined()) return {means[0], inverses[0], counts};
  // The kernel takes the counts in the type of the running statistics, which float16 is too small
  // for.
  const auto widened = [&](const at::Tensor& average) {
    return average.defined() ? average.to(messages.scalar_type()) : average;
  };
  const at::Tensor running_mean = widened(running.mean);
  const at::Tensor running_variance = widened(running.variance);
  const auto [mean, inverse_deviation] = at::batch_norm_gather_stats_with_counts(
      messages, means, inverses, running_mean, running_variance, running.momentum, epsilon, counts);
  if (!running_mean.is_same(running.mean)) {
    running.mean.copy_(running_mean);
    running.variance.copy_(running_variance);
  }
  return {mean, inverse_deviation, counts};
}

at::TensorOptions statistic_options(const at::Tensor& rows) {
  return rows.options().dtype(rows.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

}  // namespace abreast::engine
