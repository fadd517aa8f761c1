#pragma once

#include <functional>
#include <memory>

#include "model/operation.h"

namespace abreast {

// One of our operations, as a step within a user's own autograd graph.
struct OperationUse {
  std::shared_ptr<const Operation> operation;
  Call call;
  bool has_samples = true;  // if not, it makes its collectives and passes its input on
  Tensors more_inputs;      // these two have no gradients, and come after those that have
  Tensors state;
  // The same in LibTorch's operators, for derivatives of derivatives. It gets the input first.
  std::function<at::Tensor(const Tensors&)> plain;
};

// Leaves the call's statistics in `use`.
at::Tensor apply_differentiably(OperationUse& use, const at::Tensor& input, const Tensors& weights);

}  // namespace abreast
