#pragma once

// One head of scaled dot-product attention (Vaswani and others, 2017). A block of queries at a time
// meets the keys, and the backward pass works its weights out again, so no matrix of all the
// queries by all the keys ever exists.

#include <cstdint>

#include "kernels/matrix.h"

namespace abreast::engine::kernels {

struct AttentionHead {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t width = 0;
  float scale = 1;
  bool is_causal = false;  // then query i sees the keys up to i
  Rows<const float> query, key, value;
};

// The query's is written. The others are added to, and may both be absent.
struct AttentionGradients {
  Rows<float> query, key, value;
};

// In floats.
int64_t attention_scratch_size(int64_t keys, int64_t width);

void attend(const AttentionHead& head, Rows<float> output, float* scratch);
void attend_backward(const AttentionHead& head, Rows<const float> arriving,
                     const AttentionGradients& gradients, float* scratch);

}  // namespace abreast::engine::kernels
