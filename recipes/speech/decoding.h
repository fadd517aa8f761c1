#pragma once

#include <ATen/core/Tensor.h>

#include "speech/vocabulary.h"

namespace recipes::speech {

// The decoders take one utterance's logits, of shape (steps, labels), with the CTC blank last.

// Takes the most likely label at each step, merges repeats, and removes blanks.
Labels decode_greedily(const at::Tensor& logits);
// Runs prefix beam search (Hannun, Maas, Jurafsky and Ng, 2014) without a language model.
Labels decode_with_beam(const at::Tensor& logits, int64_t width);

// Returns the fewest steps in which CTC can emit the labels. Repeats need a blank between them.
int64_t steps_needed(const Labels& labels);

}  // namespace recipes::speech
