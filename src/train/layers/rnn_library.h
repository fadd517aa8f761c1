#pragma once

// Recurrent layers by way of at::gru and at::lstm, which are cuDNN's on a GPU. All are
// differentiable, and follow autocast on a GPU.

#include "train/layers/recurrence.h"
#include "train/layers/rnn_stack.h"

namespace abreast::engine {

at::Tensor library_rnn(const RnnStack::Form& form, const at::Tensor& input,
                       const Tensors& parameters, const at::Tensor& mask = {});

// For the default activations, with no recurrent dropout, and in a GRU with `reset_after`.
Tensors library_recurrence(const Recurrence& form, const Tensors& inputs, const Tensors& weights);

}  // namespace abreast::engine
