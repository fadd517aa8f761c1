#pragma once

#include "runtime/executor/operation.h"

namespace abreast::engine {

// The hash of kernels/dropout.h, before it is compared with a threshold: an int32 matrix of 24 bits
// each, with a row for each of the step's positions. `index` picks the step's random bits.
at::Tensor hashed_bits(const Step& step, int64_t index, int64_t columns, c10::Device device);
// The same bits as float32 numbers that are uniform in (0, 1).
at::Tensor hashed_uniform(const Step& step, RandomKey key, int64_t columns, c10::Device device);

}  // namespace abreast::engine
