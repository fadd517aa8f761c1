#pragma once

#include <cstdint>
#include <vector>

#include "core/graph/graph.h"
#include "kernels/rnn_layout.h"
#include "runtime/executor/function.h"

namespace abreast::engine {

// One or more GRU or LSTM layers of the standard form, each feeding the next: our fused kernel on a
// CPU, and LibTorch's, which are cuDNN's, elsewhere. Parameters: each layer's kernel, recurrent
// kernel and, if it has one, bias. A second input is a mask: a step with a 0 repeats the last
// output.
class RnnStack final : public Operation {
 public:
  struct Layer {
    int64_t units = 0;
    bool has_bias = true;
  };
  struct Form {
    std::vector<Layer> layers;
    bool return_sequences = false;
    kernels::RnnCell cell = kernels::RnnCell::gru;
  };

  explicit RnnStack(const Form& form);

  const Form& form() const { return form_; }
  Tensors forward(Call& call, const Tensors& inputs) const override;
  Tensors backward(Call& call, const Tensors& output_gradients) const override;
  bool takes_half(c10::Device device) const override { return device.is_cuda(); }

 private:
  Form form_;
  Function library_;
};

// Whether the second is a stack that reads another of its kind, which is the first.
bool can_fuse(const Node& first, const Node& second);

// Joins each run of such nodes into one, so that a tile of samples goes through them all in cache.
void fuse_rnn_stacks(Graph& graph, const std::vector<std::string>& kept_apart);

}  // namespace abreast::engine
