#pragma once

#include <functional>
#include <memory>

#include "runtime/executor/operation.h"
#include "runtime/sharding/partition.h"

namespace abreast::engine {

// One of our operations, as a step within a user's own autograd graph.
struct OperationUse {
  std::string_view name;  // of the operator that it stands for
  std::shared_ptr<const Operation> operation;
  Call call;
  double flops = 0;  // of the forward pass
  // It is set if the input is one rank's rows of these, while the weights are all the ranks'.
  std::optional<sharding::Placement> samples;
  // The same in LibTorch's operators, for derivatives of derivatives. It gets the input first.
  std::function<at::Tensor(const Tensors&)> plain;
};

// Shows an operation the tensor as it lies in memory. Were autograd to see these views, a ReLU in
// place after it would cost several copies.
class ChannelsLast final : public Operation {
 public:
  explicit ChannelsLast(std::shared_ptr<const Operation> inner) : inner_(std::move(inner)) {}

  Tensors forward(Call& call, const Tensors& inputs) const override {
    return moved(inner_->forward(call, moved(inputs, 1, -1)), -1, 1);
  }
  Tensors backward(Call& call, const Tensors& gradients) const override {
    return moved(inner_->backward(call, moved(gradients, 1, -1)), -1, 1);
  }

 private:
  static Tensors moved(Tensors tensors, int64_t from, int64_t to) {
    if (tensors.front().defined()) tensors.front() = tensors.front().movedim(from, to);
    return tensors;
  }

  std::shared_ptr<const Operation> inner_;
};

at::Tensor apply_differentiably(OperationUse& use, const at::Tensor& input, const Tensors& weights);

}  // namespace abreast::engine
