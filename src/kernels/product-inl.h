// The matrix product behind the fused kernels. Its operands are tiles that already sit in cache, so
// unlike a BLAS it packs nothing, and it can start from a bias or add to its result at no cost.

// Highway includes this file once for each instruction set.
#if defined(ABREAST_KERNELS_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ABREAST_KERNELS_PRODUCT_INL_H
#undef ABREAST_KERNELS_PRODUCT_INL_H
#else
#define ABREAST_KERNELS_PRODUCT_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/matrix.h"
#include "kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {

// A block of results stays in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
inline constexpr int kBlockRows = kLanes == 16 ? 8 : 4;
inline constexpr int kBlockVectors = 3;

// Steps of the depth between two fetches.
inline constexpr int kFetchInterval = kLanes == 16 ? 4 : 8;

template <int Height, int Vectors, typename... Ahead>
HWY_INLINE void multiply_block(const Product& p, int64_t row, int64_t column, Ahead&... ahead) {
  const Floats d;
  Vector sums[Height][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Height * Vectors; ++i) sums[i / Vectors][i % Vectors] = hn::Zero(d);

  const Strided lefts = p.left;
  const int64_t right_stride = p.right.stride;
  const float* left = lefts.data + row * lefts.row_stride;
  const float* right = p.right.data + column;
  for (int64_t k = p.depth; k > 0; --k, left += lefts.column_stride, right += right_stride) {
    if (k % kFetchInterval == 0) (ahead.advance(), ...);
    Vector factors[Vectors];
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v) factors[v] = hn::LoadU(d, right + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
      const Vector scalar = hn::Set(d, left[r * lefts.row_stride]);
#pragma GCC unroll 3
      for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::MulAdd(scalar, factors[v], sums[r][v]);
    }
  }

  // Copied out of `p`, which the compiler would otherwise read again after every store.
  const Rows<const float> addend = p.addend;
  const Rows<float> result = p.result;
#pragma GCC unroll 24
  for (int i = 0; i < Height * Vectors; ++i) {
    const int64_t r = row + i / Vectors;
    const int64_t c = column + (i % Vectors) * kLanes;
    Vector sum = sums[i / Vectors][i % Vectors];
    if (addend.data != nullptr) sum = hn::Add(sum, hn::LoadU(d, addend[r] + c));
    hn::StoreU(sum, d, result[r] + c);
  }
}

template <int Vectors, typename... Ahead>
HWY_NOINLINE void multiply_panel(const Product& p, int64_t column, Ahead&... ahead) {
  int64_t row = 0;
  for (; row + kBlockRows <= p.rows; row += kBlockRows) {
    multiply_block<kBlockRows, Vectors>(p, row, column, ahead...);
  }
  for (; row + 2 <= p.rows; row += 2) multiply_block<2, Vectors>(p, row, column);
  if (row < p.rows) multiply_block<1, Vectors>(p, row, column);
}

// Meanwhile it advances each ReadAhead that it is given.
template <typename... Ahead>
void multiply(const Product& p, Ahead&... ahead) {
  int64_t column = 0;
  int64_t vectors = p.columns / kLanes;
  // Four vectors go as two and two: a panel of one would leave the multipliers idle.
  for (; vectors >= kBlockVectors && vectors != 4; vectors -= kBlockVectors) {
    multiply_panel<kBlockVectors>(p, column, ahead...);
    column += kBlockVectors * kLanes;
  }
  for (; vectors >= 2; vectors -= 2, column += 2 * kLanes) multiply_panel<2>(p, column, ahead...);
  if (vectors == 1) multiply_panel<1>(p, column, ahead...);
}

}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
