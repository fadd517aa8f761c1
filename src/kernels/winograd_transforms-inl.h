// The transforms of F(4x4, 3x3), on a vector of channels at once.
//
// They interpolate at 0, ±a, ±b and infinity. With a and b the roots of 1/2 and 2, and not the
// usual 1 and 2, rounding costs several times less (Barabasz and others, 2020).

// Highway includes this file once for each instruction set.
#if defined(ABREAST_KERNELS_WINOGRAD_TRANSFORMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ABREAST_KERNELS_WINOGRAD_TRANSFORMS_INL_H
#undef ABREAST_KERNELS_WINOGRAD_TRANSFORMS_INL_H
#else
#define ABREAST_KERNELS_WINOGRAD_TRANSFORMS_INL_H
#endif

#include <array>
#include <numbers>

#include "kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {

template <size_t Count>
using Line = std::array<Vector, Count>;

inline constexpr float kB = std::numbers::sqrt2_v<float>;
inline constexpr float kA = kB / 2;
// One over the product of a point's distances from the others.
inline constexpr float kAtA = -2.0F / 3;
inline constexpr float kAtB = 1.0F / 6;

HWY_INLINE Vector times(float factor, Vector x) {
  return hn::Mul(hn::Set(Floats(), factor), x);
}

HWY_INLINE Vector plus(Vector sum, float factor, Vector x) {
  return hn::MulAdd(hn::Set(Floats(), factor), x, sum);
}

HWY_INLINE Line<6> from_input(const Line<6>& d) {
  const Vector even_a = plus(d[4], -2, d[2]);
  const Vector odd_a = plus(d[3], -2, d[1]);
  const Vector even_b = plus(d[4], -0.5F, d[2]);
  const Vector odd_b = plus(d[3], -0.5F, d[1]);
  return {plus(d[0] + d[4], -2.5F, d[2]), plus(even_a, kA, odd_a),  plus(even_a, -kA, odd_a),
          plus(even_b, kB, odd_b),        plus(even_b, -kB, odd_b), plus(d[1] + d[5], -2.5F, d[3])};
}

HWY_INLINE Line<6> from_kernel(const Line<3>& g) {
  const Vector even_a = times(kAtA, plus(g[0], 0.5F, g[2]));
  const Vector even_b = times(kAtB, plus(g[0], 2, g[2]));
  return {g[0],
          plus(even_a, kA * kAtA, g[1]),
          plus(even_a, -kA * kAtA, g[1]),
          plus(even_b, kB * kAtB, g[1]),
          plus(even_b, -kB * kAtB, g[1]),
          g[2]};
}

HWY_INLINE Line<4> to_output(const Line<6>& m) {
  const Vector even_a = m[1] + m[2];
  const Vector odd_a = times(kA, m[1] - m[2]);
  const Vector even_b = m[3] + m[4];
  const Vector odd_b = times(kB, m[3] - m[4]);
  return {m[0] + even_a + even_b, odd_a + odd_b, plus(times(0.5F, even_a), 2, even_b),
          plus(plus(m[5], 0.5F, odd_a), 2, odd_b)};
}

// The transposes of the last two, for the kernel's gradient.

HWY_INLINE Line<6> from_output(const Line<4>& y) {
  const Vector even_a = plus(y[0], 0.5F, y[2]);
  const Vector odd_a = plus(y[1], 0.5F, y[3]);
  const Vector even_b = plus(y[0], 2, y[2]);
  const Vector odd_b = plus(y[1], 2, y[3]);
  return {y[0],
          plus(even_a, kA, odd_a),
          plus(even_a, -kA, odd_a),
          plus(even_b, kB, odd_b),
          plus(even_b, -kB, odd_b),
          y[3]};
}

HWY_INLINE Line<3> to_kernel(const Line<6>& u) {
  const Vector even_a = times(kAtA, u[1] + u[2]);
  const Vector even_b = times(kAtB, u[3] + u[4]);
  return {u[0] + even_a + even_b, plus(times(kA * kAtA, u[1] - u[2]), kB * kAtB, u[3] - u[4]),
          plus(plus(u[5], 0.5F, even_a), 2, even_b)};
}

// Along the columns and then the rows of a square, whose cells load() and store() count by rows.
template <size_t In, size_t Out, Line<Out> (*Along)(const Line<In>&), typename Load, typename Store>
HWY_INLINE void transform_square(const Load& load, const Store& store) {
  std::array<Line<In>, Out> half;
#pragma GCC unroll 6
  for (size_t column = 0; column < In; ++column) {
    Line<In> given;
#pragma GCC unroll 6
    for (size_t row = 0; row < In; ++row) given[row] = load(row * In + column);
    const Line<Out> made = Along(given);
#pragma GCC unroll 6
    for (size_t row = 0; row < Out; ++row) half[row][column] = made[row];
  }
#pragma GCC unroll 6
  for (size_t row = 0; row < Out; ++row) {
    const Line<Out> made = Along(half[row]);
#pragma GCC unroll 6
    for (size_t column = 0; column < Out; ++column) store(row * Out + column, made[column]);
  }
}

}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
