#pragma once

#include <cstdint>

#include "base/shape.h"

// The passes of batch normalisation over an array of shape (outer, channels, inner). Each of the
// vectors has a value for each channel.
namespace abreast::kernels {

struct Channels {
  int64_t outer = 0;
  int64_t count = 0;
  int64_t inner = 0;
  Range own;  // the channels that one call works on
};

// With u = a - a_shift and v = b - b_shift: the sums of u, and of u v.
struct ChannelSums {
  const float* a = nullptr;
  const float* a_shift = nullptr;
  const float* b = nullptr;
  const float* b_shift = nullptr;
  float* sums = nullptr;
  float* products = nullptr;
};
void sum_channels(const Channels& shape, const ChannelSums& arrays);

// out = (x - mean) slope + shift, plus extra factor if there is an extra.
struct ChannelMap {
  const float* x = nullptr;
  const float* mean = nullptr;
  const float* slope = nullptr;
  const float* shift = nullptr;
  const float* extra = nullptr;
  const float* factor = nullptr;
  float* out = nullptr;
};
void map_channels(const Channels& shape, const ChannelMap& arrays);

}  // namespace abreast::kernels
