#include "kernels/attention.h"

#include <algorithm>
#include <cmath>

#include "base/shape.h"
#include "kernels/matmul.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention.cpp"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

// Of the first `seen` scores, times the scale. The rest of the padded row becomes 0.
void softmax_row(float* row, int64_t seen, int64_t columns, float scale) {
  const Floats d;
  const Vector lowest = hn::Set(d, -INFINITY);
  Vector most = lowest;
  for (int64_t i = 0; i < seen; i += kLanes) {
    const Vector score = hn::IfThenElse(hn::FirstN(d, std::min(kLanes, seen - i)),
                                        hn::LoadU(d, row + i) * hn::Set(d, scale), lowest);
    hn::StoreU(score, d, row + i);
    most = hn::Max(most, score);
  }
  most = hn::MaxOfLanes(d, most);
  Vector sum = hn::Zero(d);
  for (int64_t i = 0; i < seen; i += kLanes) {
    const Vector below = hn::LoadU(d, row + i) - most;
    const Vector weight = unless_nan(below, hn::Exp(d, below));
    hn::StoreU(weight, d, row + i);
    sum = sum + weight;
  }
  const Vector factor = hn::Set(d, 1) / hn::SumOfLanes(d, sum);
  for (int64_t i = 0; i < seen; i += kLanes) hn::StoreU(hn::LoadU(d, row + i) * factor, d, row + i);
  std::fill(row + seen, row + padded(columns), 0.0F);
}

// Turns the gradient of those weights into that of the scores.
void softmax_row_backward(const float* weights, float* row, int64_t columns, float scale) {
  const Floats d;
  std::fill(row + columns, row + padded(columns), 0.0F);
  Vector mean = hn::Zero(d);
  for (int64_t i = 0; i < columns; i += kLanes)
    mean = hn::MulAdd(hn::LoadU(d, weights + i), hn::LoadU(d, row + i), mean);
  mean = hn::SumOfLanes(d, mean);
  for (int64_t i = 0; i < columns; i += kLanes) {
    hn::StoreU((hn::LoadU(d, row + i) - mean) * hn::LoadU(d, weights + i) * hn::Set(d, scale), d,
               row + i);
  }
}

}  // namespace
}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::engine::kernels {

HWY_EXPORT(softmax_row);
HWY_EXPORT(softmax_row_backward);

namespace {

constexpr int64_t kBlockQueries = 128;

// Some of a head's queries, with their attention to the keys that any of them sees.
struct Block {
  Block(const AttentionHead& head, int64_t first, float* scratch)
      : rows(std::min(kBlockQueries, head.queries - first)),
        keys(head.is_causal ? std::min(head.keys, first + rows) : head.keys),
        weights{scratch, spread(keys)},
        spare{weights[kBlockQueries], weights.stride},
        slab(spare[kBlockQueries]) {
    matmul({rows,
            head.width,
            keys,
            as_is(head.query).from(first, 0),
            transposed(head.key),
            {},
            weights},
           slab);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t seen = head.is_causal ? std::min(keys, first + row + 1) : keys;
      HWY_DYNAMIC_DISPATCH(softmax_row)(weights[row], seen, keys, head.scale);
    }
  }

  int64_t rows;
  int64_t keys;
  Rows<float> weights;
  Rows<float> spare;  // of the same shape
  float* slab;
};

}  // namespace

int64_t attention_scratch_size(int64_t keys, int64_t width) {
  const int64_t most = std::max({keys, width, kBlockQueries});
  return 2 * kBlockQueries * spread(keys) + matmul_scratch_size(most, most);
}

void attend(const AttentionHead& head, Rows<float> output, float* scratch) {
  for (int64_t first = 0; first < head.queries; first += kBlockQueries) {
    const Block block(head, first, scratch);
    matmul({block.rows,
            block.keys,
            head.width,
            as_is(block.weights.read_only()),
            as_is(head.value),
            {},
            {output[first], output.stride}},
           block.slab);
  }
}

void attend_backward(const AttentionHead& head, Rows<const float> arriving,
                     const AttentionGradients& gradients, float* scratch) {
  for (int64_t first = 0; first < head.queries; first += kBlockQueries) {
    const auto [rows, keys, weights, scores, slab] = Block(head, first, scratch);
    const Strided dy = as_is(arriving).from(first, 0);
    matmul({rows, head.width, keys, dy, transposed(head.value), {}, scores}, slab);
    for (int64_t row = 0; row < rows; ++row)
      HWY_DYNAMIC_DISPATCH(softmax_row_backward)(weights[row], scores[row], keys, head.scale);
    matmul({rows,
            keys,
            head.width,
            as_is(scores.read_only()),
            as_is(head.key),
            {},
            {gradients.query[first], gradients.query.stride}},
           slab);
    if (gradients.key.data == nullptr) continue;
    matmul({keys, rows, head.width, transposed(scores.read_only()),
            as_is(head.query).from(first, 0), gradients.key.read_only(), gradients.key},
           slab);
    matmul({keys, rows, head.width, transposed(weights.read_only()), dy,
            gradients.value.read_only(), gradients.value},
           slab);
  }
}

}  // namespace abreast::engine::kernels
#endif
