#pragma once

// Random bits as a function of a key, a row and a column, so that they do not depend on the plan:
//
//   bits = key * (offset(row) + factor(row) * draw(column))
//
// This is multiply-add hashing, after Dietzfelbinger (1996). The three sequences never change, so a
// GPU can keep them, and needs only one pass over the whole matrix. The key and the bracket are odd.

#include <cstdint>

#include "base/shape.h"

namespace abreast::engine::kernels {

// Chris Wellons' "lowbias32".
constexpr uint32_t mix_bits(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7feb352d;
  x = (x ^ (x >> 15)) * 0x846ca68b;
  return x ^ (x >> 16);
}

constexpr uint32_t row_offset(uint32_t row) {
  return mix_bits(2 * row + 0x9e3779b9) & ~1U;
}
constexpr uint32_t row_factor(uint32_t row) {
  return mix_bits(2 * row + 0x9e3779ba) | 1;
}
constexpr uint32_t column_draw(uint32_t column) {
  return mix_bits(column + 0x3c6ef372) | 1;
}

struct DropoutMask {
  uint32_t key = 1;
  int32_t threshold = 0;  // an element is kept if its bits, as a signed number, are at least this
  float kept = 1;         // the value there; it is 0 elsewhere
};

// Fills a (rows, columns) matrix.
void fill_dropout_mask(const DropoutMask& mask, Range rows, int64_t columns, float* out);

}  // namespace abreast::engine::kernels
