#pragma once

#include <functional>
#include <utility>

#include "runtime/executor/operation.h"

namespace abreast::engine {

// An opaque function on tensors, whose backward pass comes from autograd. A user's own module is
// one of these, and so is any built-in layer that would gain nothing from a hand-written one.
class Function : public Operation {
 public:
  using Body = std::function<Tensors(const Tensors& inputs, const Tensors& parameters)>;

  explicit Function(Body body) : body_(std::move(body)) {}

  Tensors forward(Call& call, const Tensors& inputs) const override;
  Tensors backward(Call& call, const Tensors& output_gradients) const override;
  bool takes_half(c10::Device /*device*/) const override { return true; }

 private:
  Body body_;
};

// The gradient of a scalar that autograd has traced from `leaf`.
at::Tensor gradient_of(const at::Tensor& scalar, const at::Tensor& leaf);
// The same for several. It is undefined for those that play no part.
Tensors gradients_of(const at::Tensor& scalar, const Tensors& leaves);

}  // namespace abreast::engine
