#pragma once

// Batch normalisation across GPUs, by the kernels that torch.nn.SyncBatchNorm uses. Each direction
// takes one collective and never makes the host wait. The channels are the second axis.

#include "runtime/comm/communicator.h"

namespace abreast::engine {

struct BatchStatistics {
  at::Tensor mean;
  at::Tensor inverse_deviation;
  at::Tensor counts;  // of each rank's values in a channel
};

// Running statistics in PyTorch's form, in which the variance is unbiased.
struct RunningStatistics {
  at::Tensor mean;
  at::Tensor variance;
  double momentum = 0;
};

// Their messages differ from those of merge_moments(), so every member of the group must use them.
inline bool can_use_gpu_kernels(c10::Device device, const Communicator* group) {
  return device.is_cuda() && (group == nullptr || !group->mixes_devices());
}

// What a rank with these rows, which may be none, tells the others.
at::Tensor statistics_message(const at::Tensor& rows, double epsilon);
// From all the ranks' messages, a row for each. `running` may be undefined.
BatchStatistics merge_statistics(const at::Tensor& messages, double epsilon,
                                 const RunningStatistics& running = {});

// Statistics and their gradients are in float32 for half-precision rows.
at::TensorOptions statistic_options(const at::Tensor& rows);

}  // namespace abreast::engine
