#include "kernels/matrix.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/matrix.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

// Each round rotates the bits of an element's index by one, and half of those bits are its row.
HWY_INLINE void transpose_square(Rows<const float> from, Rows<float> to) {
  const Floats d;
  Vector rows[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = hn::LoadU(d, from[i]);
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vector next[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(d, rows[2 * i + 1], rows[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(d, rows[2 * i + 1], rows[2 * i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#endif
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) hn::StoreU(rows[i], d, to[i]);
}

void transpose_squares(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
  constexpr int64_t kBand = 256;
  const int64_t whole_rows = rows / kLanes * kLanes;
  const int64_t whole_columns = columns / kLanes * kLanes;
  for (int64_t band = 0; band < whole_columns; band += kBand) {
    for (int64_t top = 0; top < whole_rows; top += kLanes) {
      for (int64_t left = band; left < std::min(whole_columns, band + kBand); left += kLanes)
        transpose_square({from[top] + left, from.stride}, {to[left] + top, to.stride});
    }
  }
  for (int64_t row = whole_columns < columns ? 0 : whole_rows; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      to[column][row] = from[row][column];
  }
}

void add_vectors(float* HWY_RESTRICT sum, const float* HWY_RESTRICT more, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum[i] += more[i];
}

}  // namespace
}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::engine::kernels {

HWY_EXPORT(transpose_squares);
HWY_EXPORT(add_vectors);

void transpose(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
  HWY_DYNAMIC_DISPATCH(transpose_squares)(from, rows, columns, to);
}

void add_to(float* sum, const float* more, int64_t count) {
  HWY_DYNAMIC_DISPATCH(add_vectors)(sum, more, count);
}

}  // namespace abreast::engine::kernels
#endif
