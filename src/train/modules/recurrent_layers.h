#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace abreast::engine {

// at::gru, at::lstm, at::rnn_relu and at::rnn_tanh, which take the same arguments. They run on this
// rank's sequences, and a GRU on a CPU runs on our kernel.
void recurrent_layer(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace abreast::engine
