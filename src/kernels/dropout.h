#pragma once

// Dropout's mask as a hash of a key, the sample's position in the global batch, and the element:
//
//   keep = mix(mix(position ^ row_key) + mix(element ^ column_key)) >> 8 >= threshold
//
// mix() is Chris Wellons' "lowbias32". It needs only 32-bit integers, so a GPU can compute the
// same mask.

#include <array>
#include <cstdint>

#include "base/shape.h"

namespace abreast::engine::kernels {

inline constexpr std::array<uint32_t, 2> kMixFactors{0x7feb352d, 0x846ca68b};

constexpr uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * kMixFactors[0];
  x = (x ^ (x >> 15)) * kMixFactors[1];
  return x ^ (x >> 16);
}

struct DropoutMask {
  uint32_t row_key = 0;
  uint32_t column_key = 0;
  uint32_t threshold = 0;  // the rate times 2^24
  float kept = 1;          // the value where an element is kept; it is 0 elsewhere
};

// Fills a (positions, columns) matrix.
void fill_dropout_mask(const DropoutMask& mask, Range positions, int64_t columns, float* out);

}  // namespace abreast::engine::kernels
