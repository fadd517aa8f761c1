// The element-wise half of one step, forward and backward. With x* for projections of the input and
// h* for those of the state h, a GRU has
//
//   z = sigmoid(xz + hz)    r = sigmoid(xr + hr)    n = tanh(xn + r * hn)    h' = n + z * (h - n)
//
// and an LSTM, whose gates i, f and o are sigmoids of such sums and g a tanh,
//
//   c' = f * c + i * g      h' = o * tanh(c')
//
// An absent matrix stands for zeros.

// Highway includes this file once for each instruction set.
#if defined(ABREAST_KERNELS_RNN_GATES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ABREAST_KERNELS_RNN_GATES_INL_H
#undef ABREAST_KERNELS_RNN_GATES_INL_H
#else
#define ABREAST_KERNELS_RNN_GATES_INL_H
#endif

#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>
#include <algorithm>

#include "kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {

HWY_INLINE Vector sigmoid(Vector x) {
  const Floats d;
  const Vector one = hn::Set(d, 1);
  return hn::Div(one, hn::Add(one, hn::Exp(d, hn::Min(hn::Neg(x), hn::Set(d, 80)))));
}

HWY_INLINE Vector load_or_zero(Rows<const float> matrix, int64_t row, int64_t column) {
  return matrix.data == nullptr ? hn::Zero(Floats{}) : hn::LoadU(Floats{}, matrix[row] + column);
}

struct Opening {
  int64_t rows, width;
  Rows<const float> from_input, from_state;
  Rows<const float> state, kept_before;
  Rows<const float> mask;
  Rows<float> kept;  // for the backward pass: (z, r, n, hn), or (i, f, g, o, c')
  Rows<float> next_state;

  bool is_masked(int64_t row) const { return mask.data != nullptr && *mask[row] == 0; }
};

// The gradient of h' is the first block of `carried` plus `from_above`, and that of c' the second
// block. A step leaves there the parts that reach h and c directly.
struct Closing {
  int64_t rows, width;
  Rows<const float> kept;
  Rows<const float> state, kept_before;
  Rows<const float> from_above;
  Rows<float> carried;
  Rows<float> gradients;  // of (xn, xz = hz, xr = hr, hn), or of the sums in (i, f, g, o)
};

inline void copy_or_zero(Rows<const float> from, int64_t row, int64_t column, int64_t width,
                         float* to) {
  for (int64_t u = 0; u < width; u += kLanes)
    hn::StoreU(load_or_zero(from, row, column + u), Floats{}, to + u);
}

inline void open_gru(const Opening step) {
  const Floats d;
  const int64_t width = step.width;
  for (int64_t row = 0; row < step.rows; ++row) {
    float* const kept = step.kept[row];
    if (step.is_masked(row)) {  // with z = 1, the backward pass needs no mask
      copy_or_zero(step.state, row, 0, width, step.next_state[row]);
      std::fill_n(std::fill_n(kept, width, 1.0F), 3 * width, 0.0F);
      continue;
    }
    for (int64_t u = 0; u < width; u += kLanes) {
      const float* x = step.from_input[row] + u;
      const float* h = step.from_state[row] + u;
      const Vector h_n = hn::LoadU(d, h + 2 * width);
      const Vector z_sum = hn::LoadU(d, x + width) + hn::LoadU(d, h);
      const Vector r_sum = hn::LoadU(d, x + 2 * width) + hn::LoadU(d, h + width);
      const Vector z = sigmoid(z_sum);
      const Vector r = sigmoid(r_sum);
      const Vector n_sum = hn::MulAdd(r, h_n, hn::LoadU(d, x));
      const Vector n = hn::Tanh(d, n_sum);
      const Vector next = hn::MulAdd(z, load_or_zero(step.state, row, u) - n, n);
      hn::StoreU(unless_nan(hn::Abs(z_sum) + hn::Abs(r_sum) + hn::Abs(n_sum), next), d,
                 step.next_state[row] + u);
      hn::StoreU(z, d, kept + u);
      hn::StoreU(r, d, kept + width + u);
      hn::StoreU(n, d, kept + 2 * width + u);
      hn::StoreU(h_n, d, kept + 3 * width + u);
    }
  }
}

inline void close_gru(const Closing step) {
  const Floats d;
  const Vector one = hn::Set(d, 1);
  const int64_t width = step.width;
  for (int64_t row = 0; row < step.rows; ++row) {
    for (int64_t u = 0; u < width; u += kLanes) {
      const float* const kept = step.kept[row] + u;
      float* const gradients = step.gradients[row] + u;
      const Vector z = hn::LoadU(d, kept);
      const Vector r = hn::LoadU(d, kept + width);
      const Vector n = hn::LoadU(d, kept + 2 * width);
      const Vector d_next =
          hn::LoadU(d, step.carried[row] + u) + load_or_zero(step.from_above, row, u);
      const Vector d_n = d_next * (one - z);
      const Vector d_xn = d_n * hn::NegMulAdd(n, n, one);
      const Vector d_hn = d_xn * r;
      const Vector d_z = d_n * z * (load_or_zero(step.state, row, u) - n);
      const Vector d_r = d_hn * hn::LoadU(d, kept + 3 * width) * (one - r);
      hn::StoreU(d_next * z, d, step.carried[row] + u);
      hn::StoreU(d_xn, d, gradients);
      hn::StoreU(d_z, d, gradients + width);
      hn::StoreU(d_r, d, gradients + 2 * width);
      hn::StoreU(d_hn, d, gradients + 3 * width);
    }
  }
}

// No gate is negative, so this marks a masked step of an LSTM.
inline constexpr float kSkipped = -1;

inline void open_lstm(const Opening step) {
  const Floats d;
  const int64_t width = step.width;
  for (int64_t row = 0; row < step.rows; ++row) {
    float* const kept = step.kept[row];
    if (step.is_masked(row)) {
      copy_or_zero(step.state, row, 0, width, step.next_state[row]);
      copy_or_zero(step.kept_before, row, 4 * width, width, kept + 4 * width);
      kept[0] = kSkipped;
      continue;
    }
    for (int64_t u = 0; u < width; u += kLanes) {
      const auto sum = [&](int64_t gate) HWY_ATTR {
        return hn::LoadU(d, step.from_input[row] + gate * width + u) +
               hn::LoadU(d, step.from_state[row] + gate * width + u);
      };
      const Vector sums[] = {sum(0), sum(1), sum(2), sum(3)};
      const Vector i = sigmoid(sums[0]);
      const Vector f = sigmoid(sums[1]);
      const Vector g = hn::Tanh(d, sums[2]);
      const Vector o = sigmoid(sums[3]);
      const Vector c = hn::MulAdd(f, load_or_zero(step.kept_before, row, 4 * width + u), i * g);
      const Vector witness =
          hn::Abs(sums[0]) + hn::Abs(sums[1]) + hn::Abs(sums[2]) + hn::Abs(sums[3]);
      hn::StoreU(unless_nan(witness, o * hn::Tanh(d, c)), d, step.next_state[row] + u);
      hn::StoreU(i, d, kept + u);
      hn::StoreU(f, d, kept + width + u);
      hn::StoreU(g, d, kept + 2 * width + u);
      hn::StoreU(o, d, kept + 3 * width + u);
      hn::StoreU(c, d, kept + 4 * width + u);
    }
  }
}

inline void close_lstm(const Closing step) {
  const Floats d;
  const Vector one = hn::Set(d, 1);
  const int64_t width = step.width;
  for (int64_t row = 0; row < step.rows; ++row) {
    if (step.kept[row][0] == kSkipped) {
      if (step.from_above.data != nullptr) add_to(step.carried[row], step.from_above[row], width);
      std::fill_n(step.gradients[row], 4 * width, 0.0F);
      continue;
    }
    for (int64_t u = 0; u < width; u += kLanes) {
      const float* const kept = step.kept[row] + u;
      float* const carried = step.carried[row] + u;
      float* const gradients = step.gradients[row] + u;
      const Vector i = hn::LoadU(d, kept);
      const Vector f = hn::LoadU(d, kept + width);
      const Vector g = hn::LoadU(d, kept + 2 * width);
      const Vector o = hn::LoadU(d, kept + 3 * width);
      const Vector squashed = hn::Tanh(d, hn::LoadU(d, kept + 4 * width));
      const Vector d_squashed = (hn::LoadU(d, carried) + load_or_zero(step.from_above, row, u)) * o;
      const Vector d_c = hn::MulAdd(d_squashed, hn::NegMulAdd(squashed, squashed, one),
                                    hn::LoadU(d, carried + width));
      const Vector d_before = d_c * f;
      const Vector d_g = d_c * i;
      const Vector d_f = d_before * (one - f) * load_or_zero(step.kept_before, row, 4 * width + u);
      hn::StoreU(hn::Zero(d), d, carried);
      hn::StoreU(d_before, d, carried + width);
      hn::StoreU(d_g * g * (one - i), d, gradients);
      hn::StoreU(d_f, d, gradients + width);
      hn::StoreU(d_g * hn::NegMulAdd(g, g, one), d, gradients + 2 * width);
      hn::StoreU(d_squashed * squashed * (one - o), d, gradients + 3 * width);
    }
  }
}

}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
