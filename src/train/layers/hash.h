#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/dropout.h"

// The arithmetic of kernels/dropout.h on int32 tensors, whose shifts keep the sign.
namespace abreast::engine {

inline at::Tensor shifted_right(const at::Tensor& x, int bits) {
  return x.bitwise_right_shift(bits).bitwise_and_((1 << (32 - bits)) - 1);
}

inline at::Tensor mix_bits(at::Tensor x) {
  x = x.bitwise_xor(shifted_right(x, 16)).mul_(static_cast<int32_t>(kernels::kMixFactors[0]));
  x = x.bitwise_xor(shifted_right(x, 15)).mul_(static_cast<int32_t>(kernels::kMixFactors[1]));
  return x.bitwise_xor(shifted_right(x, 16));
}

}  // namespace abreast::engine
