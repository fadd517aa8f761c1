#pragma once

#include "runtime/executor/operation.h"

namespace abreast::engine {

// Of two values of the same shape, as at the end of a residual block.
class Addition final : public Operation {
 public:
  Tensors forward(Call& /*call*/, const Tensors& inputs) const override {
    return {inputs[0].add(inputs[1])};
  }
  Tensors backward(Call& /*call*/, const Tensors& gradients) const override {
    return {gradients[0], gradients[0]};
  }
  bool takes_half(c10::Device /*device*/) const override { return true; }
};

}  // namespace abreast::engine
