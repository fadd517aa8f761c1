#include "kernels/channels.h"

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/channels.cpp"
#include <hwy/foreach_target.h>

#include "kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

// Runs are summed in float32, and their sums in float64.
constexpr int64_t kRun = 256;

bool is_masked(const Channels& shape, int64_t row) {
  return shape.mask != nullptr && shape.mask[row] == 0;
}

void sum_along_inner(const Channels shape, const ChannelSums in) {
  const Floats floats;
  for (int64_t channel = shape.own.begin; channel < shape.own.end; ++channel) {
    const float a_shift = in.a_shift[channel];
    const float b_shift = in.b_shift[channel];
    double sum = 0;
    double product = 0;
    for (int64_t row = 0; row < shape.outer; ++row) {
      if (is_masked(shape, row)) continue;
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

// Calls work(tag, channel) on whole vectors of channels, and then on single ones.
template <typename Work>
HWY_INLINE void across(Range channels, const Work& work) {
  int64_t channel = channels.begin;
  for (; channel + kLanes <= channels.end; channel += kLanes) work(Floats(), channel);
  for (; channel < channels.end; ++channel) work(hn::CappedTag<float, 1>(), channel);
}

// Both passes decide by the same operations, so they agree on every sign.
template <typename Tag>
struct Gate {
  using V = hn::Vec<Tag>;

  HWY_INLINE Gate(Tag d, const Rectifier& rectifier, int64_t channel)
      : leak(hn::Set(d, rectifier.leak)),
        slope(rectifier.slope != nullptr ? hn::LoadU(d, rectifier.slope + channel) : hn::Zero(d)),
        shift(rectifier.slope != nullptr ? hn::LoadU(d, rectifier.shift + channel) : leak) {}

  HWY_INLINE V pass(V value, V centered) const {
    return hn::IfThenElse(hn::MulAdd(centered, slope, shift) > hn::Zero(Tag()), value,
                          value * leak);
  }

  V leak, slope, shift;
};

// With the channels last, a vector of them goes down a few rows at a time.
constexpr int64_t kFewRows = 8;

void sum_along_outer(const Channels shape, const ChannelSums in) {
  constexpr int64_t kWidth = 256;
  for (int64_t first = shape.own.begin; first < shape.own.end; first += kWidth) {
    const int64_t width = std::min(kWidth, shape.own.end - first);
    std::array<std::array<double, kWidth>, 2> totals{};
    std::array<std::array<float, kWidth>, 2> run{};
    for (int64_t top = 0; top < shape.outer; top += kFewRows) {
      const int64_t bottom = std::min(shape.outer, top + kFewRows);
      across({first, first + width}, [&](auto d, int64_t channel) HWY_ATTR {
        const Gate gate(d, in.rectifier, channel);
        auto sum = hn::LoadU(d, &run[0][channel - first]);
        auto product = hn::LoadU(d, &run[1][channel - first]);
        for (int64_t row = top; row < bottom; ++row) {
          if (is_masked(shape, row)) continue;
          const int64_t at = row * shape.count + channel;
          const auto v = hn::LoadU(d, in.b + at) - hn::LoadU(d, in.b_shift + channel);
          const auto u = gate.pass(hn::LoadU(d, in.a + at) - hn::LoadU(d, in.a_shift + channel), v);
          sum = sum + u;
          product = hn::MulAdd(u, v, product);
        }
        hn::StoreU(sum, d, &run[0][channel - first]);
        hn::StoreU(product, d, &run[1][channel - first]);
      });
      if (bottom % kRun != 0 && bottom < shape.outer) continue;
      for (int64_t i = 0; i < width; ++i) {
        totals[0][i] += std::exchange(run[0][i], 0);
        totals[1][i] += std::exchange(run[1][i], 0);
      }
    }
    std::copy_n(totals[0].begin(), width, in.sums + first);
    std::copy_n(totals[1].begin(), width, in.products + first);
  }
}

template <bool HasExtra>
void map_along_outer(const Channels shape, const ChannelMap in) {
  for (int64_t top = 0; top < shape.outer; top += kFewRows) {
    across(shape.own, [&](auto d, int64_t channel) HWY_ATTR {
      const Gate gate(d, in.rectifier, channel);
      const auto mean = hn::LoadU(d, in.mean + channel);
      const auto slope = hn::LoadU(d, in.slope + channel);
      const auto shift = hn::LoadU(d, in.shift + channel);
      for (int64_t row = top; row < std::min(shape.outer, top + kFewRows); ++row) {
        const int64_t at = row * shape.count + channel;
        const auto centered = hn::LoadU(d, in.x + at) - mean;
        const auto plain = hn::MulAdd(centered, slope, shift);
        if constexpr (HasExtra) {
          const auto extra =
              gate.pass(hn::LoadU(d, in.extra + at), centered) * hn::LoadU(d, in.factor + channel);
          const auto sum = is_masked(shape, row) ? extra : plain + extra;
          hn::StoreU(hn::IfThenElse(sum > hn::Zero(d), sum, sum * hn::Set(d, in.last_leak)), d,
                     in.out + at);
        } else {
          hn::StoreU(gate.pass(plain, centered), d, in.out + at);
        }
      }
    });
  }
}

template <bool HasExtra>
void map_along_inner(const Channels shape, const ChannelMap in) {
  float* HWY_RESTRICT out = in.out;
  for (int64_t row = 0; row < shape.outer; ++row) {
    const float weight = is_masked(shape, row) ? 0 : 1;
    for (int64_t channel = shape.own.begin; channel < shape.own.end; ++channel) {
      const int64_t begin = (row * shape.count + channel) * shape.inner;
      for (int64_t i = begin; i < begin + shape.inner; ++i) {
        const float plain = (in.x[i] - in.mean[channel]) * in.slope[channel] + in.shift[channel];
        out[i] = HasExtra ? weight * plain + in.extra[i] * in.factor[channel] : plain;
      }
    }
  }
}

void map_loop(const Channels shape, const ChannelMap in) {
  if (shape.inner == 1) {
    in.extra != nullptr ? map_along_outer<true>(shape, in) : map_along_outer<false>(shape, in);
  } else {
    in.extra != nullptr ? map_along_inner<true>(shape, in) : map_along_inner<false>(shape, in);
  }
}

}  // namespace
}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::engine::kernels {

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

}  // namespace abreast::engine::kernels
#endif
