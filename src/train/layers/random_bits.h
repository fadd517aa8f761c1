#pragma once

#include <ATen/core/Tensor.h>

#include "base/random.h"
#include "base/shape.h"

// The random bits of kernels/dropout.h, as int32 tensors on any device.
namespace abreast::engine {

// The bits are offsets + factors * draws.
struct RandomBits {
  at::Tensor offsets;  // (rows, 1)
  at::Tensor factors;  // (rows, 1)
  at::Tensor draws;    // (columns)

  RandomBits(RandomKey key, Range rows, int64_t columns, c10::Device device);

  at::Tensor matrix() const { return offsets.addcmul(factors, draws); }
};

uint32_t odd_key(RandomKey key);
// The bits are less than this at the given rate.
int32_t threshold_for(double rate);

}  // namespace abreast::engine
