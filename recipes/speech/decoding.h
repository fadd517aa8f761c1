#pragma once

#include <ATen/core/Tensor.h>

#include "speech/vocabulary.h"

namespace recipes::speech {

// These take an utterance's logits, as (steps, labels) with the blank last.

// The likeliest label of each step, less repeats and blanks.
Labels decode_greedily(const at::Tensor& logits);
// Prefix beam search, after Hannun, Maas, Jurafsky and Ng (2014), with no language model.
Labels decode_with_beam(const at::Tensor& logits, int64_t width);

// A repeated label needs a blank between.
int64_t steps_needed(const Labels& labels);

}  // namespace recipes::speech
