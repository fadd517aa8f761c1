#pragma once

#include "train/layers/activation.h"

namespace abreast::engine {

// Any recurrent layer, step by step. The forms that have no fused kernel take this path.
//
// Inputs: the sequence, and then those that are present of the mask, the recurrent dropout's
// factors for each gate, and the first states. Outputs: the result, and the last states if wanted.
struct Recurrence {
  enum class Cell { simple, gru, lstm };

  Cell cell = Cell::simple;
  Activation activation;
  Activation gate_activation;
  bool reset_after = false;
  bool has_mask = false;
  bool has_dropout = false;
  bool has_first_states = false;
  bool zeroes_padding = false;  // instead of repeating the last output there
  bool returns_sequences = false;
  bool returns_states = false;

  int64_t gates() const;
  size_t states() const { return cell == Cell::lstm ? 2 : 1; }
  Tensors first_states(const Tensors& inputs, int64_t units) const;
  // The outputs, given the result and the last states.
  Tensors with_states(const at::Tensor& result, Tensors last) const;

  Tensors operator()(const Tensors& inputs, const Tensors& weights) const;
};

}  // namespace abreast::engine
