#pragma once

#include <ATen/core/Tensor.h>

#include "base/random.h"

namespace abreast::engine {

// An int32 matrix of random bits, `offsets + factors * draws`, which is the same on any device.
// This is multiply-add hashing, after Dietzfelbinger (1996). A device keeps three fixed sequences,
// and multiplies the first two by the key. So it needs only one pass over the whole matrix.
struct RandomBits {
  at::Tensor offsets;  // (rows, 1)
  at::Tensor factors;  // (rows, 1)
  at::Tensor draws;    // (columns)

  RandomBits(RandomKey key, int64_t rows, int64_t columns, c10::Device device);
};

// The bits are less than this at the given rate.
int32_t threshold_for(double rate);

}  // namespace abreast::engine
