#pragma once

#include "runtime/comm/communicator.h"

namespace abreast::engine {

struct Moments {
  at::Tensor mean;
  at::Tensor variance;  // biased
  at::Tensor count;
};

// Every rank's `mine` as one row of a matrix. The group is null if there is no other rank.
at::Tensor gather_rows(Communicator* group, const at::Tensor& mine);

// Merges the ranks' counts, means and sums of squared deviations, after Chan, Golub and LeVeque.
// Sums of squares would be simpler, but cancel badly in float32 when the mean is large.
Moments merge_moments(const at::Tensor& gathered);

}  // namespace abreast::engine
