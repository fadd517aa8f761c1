#pragma once

#include "runtime/executor/operation.h"

namespace abreast::engine {

// Float32 on a CPU, as (samples, heads, positions, width), with a stride of 1 across the width. The
// query is the input, and the key and the value stand in the place of parameters.
class Attention final : public Operation {
 public:
  Attention(double scale, bool is_causal) : scale_(scale), is_causal_(is_causal) {}

  Tensors forward(Call& call, const Tensors& inputs) const override;
  Tensors backward(Call& call, const Tensors& output_gradients) const override;

  // The same in LibTorch's operators.
  at::Tensor plain(const Tensors& query_key_value) const;

 private:
  double scale_;
  bool is_causal_;
};

}  // namespace abreast::engine
