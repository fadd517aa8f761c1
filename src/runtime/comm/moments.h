#pragma once

#include "runtime/comm/communicator.h"

namespace abreast::engine {

struct Moments {
  at::Tensor mean;
  at::Tensor variance;  // biased
  at::Tensor count;
};

// Merges the ranks' (count, mean, sum of squared deviations) rows, after Chan, Golub and LeVeque.
// Sums of squares would be simpler, but cancel badly in float32 when the mean is large.
Moments merge_moments(Communicator& group, const at::Tensor& mine);

}  // namespace abreast::engine
