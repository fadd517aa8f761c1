#include "kernels/channels.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/channels.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::kernels::HWY_NAMESPACE {
namespace {

// Runs are summed in float32, and their sums in float64.
constexpr int64_t kRun = 256;

void sum_along_inner(const Channels shape, const ChannelSums in) {
  const Floats floats;
  for (int64_t channel = shape.own.begin; channel < shape.own.end; ++channel) {
    const float a_shift = in.a_shift[channel];
    const float b_shift = in.b_shift[channel];
    double sum = 0;
    double product = 0;
    for (int64_t row = 0; row < shape.outer; ++row) {
      int64_t i = (row * shape.count + channel) * shape.inner;
      const int64_t end = i + shape.inner;
      while (i + kLanes <= end) {
        Vector sums = hn::Zero(floats);
        Vector products = sums;
        for (const int64_t last = std::min(end, i + kRun * kLanes); i + kLanes <= last;
             i += kLanes) {
          const Vector u = hn::Sub(hn::LoadU(floats, in.a + i), hn::Set(floats, a_shift));
          sums = hn::Add(sums, u);
          products = hn::MulAdd(u, hn::Sub(hn::LoadU(floats, in.b + i), hn::Set(floats, b_shift)),
                                products);
        }
        sum += hn::GetLane(hn::SumOfLanes(floats, sums));
        product += hn::GetLane(hn::SumOfLanes(floats, products));
      }
      for (; i < end; ++i) {
        sum += in.a[i] - a_shift;
        product += (in.a[i] - a_shift) * (in.b[i] - b_shift);
      }
    }
    in.sums[channel] = static_cast<float>(sum);
    in.products[channel] = static_cast<float>(product);
  }
}

// With the channels last, they are what the compiler vectorises.
void sum_along_outer(const Channels shape, const ChannelSums in) {
  constexpr int64_t kWidth = 256;
  for (int64_t first = shape.own.begin; first < shape.own.end; first += kWidth) {
    const int64_t width = std::min(kWidth, shape.own.end - first);
    std::array<std::array<double, kWidth>, 2> totals{};
    for (int64_t run = 0; run < shape.outer; run += kRun) {
      std::array<std::array<float, kWidth>, 2> sums{};
      for (int64_t row = run; row < std::min(shape.outer, run + kRun); ++row) {
        const int64_t at = row * shape.count + first;
        for (int64_t i = 0; i < width; ++i) {
          const float u = in.a[at + i] - in.a_shift[first + i];
          sums[0][i] += u;
          sums[1][i] += u * (in.b[at + i] - in.b_shift[first + i]);
        }
      }
      for (int64_t i = 0; i < width; ++i) {
        totals[0][i] += sums[0][i];
        totals[1][i] += sums[1][i];
      }
    }
    std::copy_n(totals[0].begin(), width, in.sums + first);
    std::copy_n(totals[1].begin(), width, in.products + first);
  }
}

template <bool HasExtra>
HWY_INLINE void map_rows(const Channels shape, const ChannelMap in) {
  float* HWY_RESTRICT out = in.out;
  const auto value = [&](int64_t i, int64_t channel) {
    const float plain = (in.x[i] - in.mean[channel]) * in.slope[channel] + in.shift[channel];
    return HasExtra ? plain + in.extra[i] * in.factor[channel] : plain;
  };
  for (int64_t row = 0; row < shape.outer; ++row) {
    const int64_t first = row * shape.count;
    if (shape.inner == 1) {
      for (int64_t channel = shape.own.begin; channel < shape.own.end; ++channel)
        out[first + channel] = value(first + channel, channel);
      continue;
    }
    for (int64_t channel = shape.own.begin; channel < shape.own.end; ++channel) {
      const int64_t begin = (first + channel) * shape.inner;
      for (int64_t i = begin; i < begin + shape.inner; ++i) out[i] = value(i, channel);
    }
  }
}

void map_loop(const Channels shape, const ChannelMap in) {
  in.extra != nullptr ? map_rows<true>(shape, in) : map_rows<false>(shape, in);
}

}  // namespace
}  // namespace abreast::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::kernels {

HWY_EXPORT(sum_along_inner);
HWY_EXPORT(sum_along_outer);
HWY_EXPORT(map_loop);

void sum_channels(const Channels& shape, const ChannelSums& arrays) {
  if (shape.inner == 1) {
    HWY_DYNAMIC_DISPATCH(sum_along_outer)(shape, arrays);
  } else {
    HWY_DYNAMIC_DISPATCH(sum_along_inner)(shape, arrays);
  }
}

void map_channels(const Channels& shape, const ChannelMap& arrays) {
  HWY_DYNAMIC_DISPATCH(map_loop)(shape, arrays);
}

}  // namespace abreast::kernels
#endif
