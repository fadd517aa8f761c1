#pragma once

#include <cstdint>

#include "base/shape.h"

// The passes of batch normalisation over an array of shape (outer, channels, inner). Each of the
// vectors has a value for each channel.
namespace abreast::engine::kernels {

struct Channels {
  int64_t outer = 0;
  int64_t count = 0;
  int64_t inner = 0;
  // By outer index. Rows with a 0 are left out of sums, and get only their extra from a map.
  const float* mask = nullptr;
  Range own;  // the channels that one call works on
};

// A ReLU, maybe leaky, that follows (x - mean) slope + shift. It needs an inner size of 1.
struct Rectifier {
  float leak = 1;
  const float* slope = nullptr;  // null if there is none
  const float* shift = nullptr;
};

// With u = a - a_shift and v = b - b_shift: the sums of u, and of u v. With a rectifier of b, u is
// first taken back through it.
struct ChannelSums {
  const float* a = nullptr;
  const float* a_shift = nullptr;
  const float* b = nullptr;
  const float* b_shift = nullptr;
  float* sums = nullptr;
  float* products = nullptr;
  Rectifier rectifier;
};
void sum_channels(const Channels& shape, const ChannelSums& arrays);

// out = (x - mean) slope + shift, plus extra factor if there is an extra. A rectifier of x takes
// the extra back through it, or if there is none, is applied to the result.
struct ChannelMap {
  const float* x = nullptr;
  const float* mean = nullptr;
  const float* slope = nullptr;
  const float* shift = nullptr;
  const float* extra = nullptr;
  const float* factor = nullptr;
  float* out = nullptr;
  Rectifier rectifier;
  float last_leak = 1;  // of a ReLU after the extra has been added. It needs an inner size of 1.
};
void map_channels(const Channels& shape, const ChannelMap& arrays);

}  // namespace abreast::engine::kernels
