#pragma once

// A stack of GRU or LSTM layers as one kernel: tanh and sigmoid, a GRU's reset gate applied after
// the recurrent product (Cho et al. 2014, arXiv:1406.1078v1), and zero initial states. It allocates
// nothing.
// Calls on different samples may run at once if each has its own scratch and packed gradients.

#include <cstdint>

#include "kernels/rnn_layout.h"

namespace abreast::engine::kernels {

struct RnnForward {
  int64_t samples = 0;
  const float* packed = nullptr;
  const float* input = nullptr;  // (samples, steps, inputs)
  const float* mask = nullptr;   // (samples, steps), or null. A 0 leaves the states as they are.
  float* output = nullptr;       // (samples, steps, units) or (samples, units)
  float* saved = nullptr;        // saved_size for each sample, or for one tile if not `keep`
  bool keep = false;
  float* scratch = nullptr;
};

struct RnnBackward {
  int64_t samples = 0;
  const float* packed = nullptr;
  const float* input = nullptr;
  const float* saved = nullptr;
  const float* output_gradient = nullptr;
  float* input_gradient = nullptr;    // null when nobody needs it
  float* packed_gradients = nullptr;  // added to
  float* scratch = nullptr;
};

void rnn_forward(const RnnLayout& layout, const RnnForward& pass);
void rnn_backward(const RnnLayout& layout, const RnnBackward& pass);

}  // namespace abreast::engine::kernels
