#include "train/layers/low_rank.h"

#include <ATen/ops/zeros_like.h>

namespace abreast::engine {
namespace {

at::Tensor as_matrix(const at::Tensor& x) {
  return x.view({-1, x.size(-1)});
}

class LowRank final : public Operation {
 public:
  LowRank(std::shared_ptr<Operation> inner, double scale)
      : inner_(std::move(inner)), scale_(scale) {}

  bool takes_half(c10::Device device) const override { return inner_->takes_half(device); }
  std::optional<int64_t> index_limit() const override { return inner_->index_limit(); }

  Tensors forward(Call& call, const Tensors& inputs) const override {
    Call merged = merge(call);
    // Going forward, it needs to know only that there will be such a gradient.
    merged.gradients.front() = call.gradients.back();
    Tensors outputs = inner_->forward(merged, inputs);
    call.saved = std::move(merged.saved);
    return outputs;
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    Call merged = merge(call);
    if (!call.gradients.back().defined()) return inner_->backward(merged, output_gradients);
    const at::Tensor whole = merged.gradients.front() = at::zeros_like(call.parameters.front());
    Tensors input_gradients = inner_->backward(merged, output_gradients);
    const size_t left = merged.parameters.size();
    as_matrix(call.gradients[left]).addmm_(as_matrix(whole), call.parameters.back().t(), 1, scale_);
    call.gradients.back().addmm_(as_matrix(call.parameters[left]).t(), as_matrix(whole), 1, scale_);
    return input_gradients;
  }

 private:
  // The call as the inner operation sees it.
  Call merge(const Call& call) const {
    const size_t count = call.parameters.size() - 2;
    Call merged = call;
    merged.parameters.resize(count);
    merged.gradients.resize(count);
    merged.parameters.front() = add_low_rank_update(
        call.parameters.front().clone(), call.parameters[count], call.parameters.back(), scale_);
    merged.deferred = nullptr;
    merged.after_gradient = nullptr;
    return merged;
  }

  std::shared_ptr<Operation> inner_;
  double scale_;
};

}  // namespace

std::shared_ptr<Operation> with_low_rank_update(std::shared_ptr<Operation> operation,
                                                double scale) {
  return std::make_shared<LowRank>(std::move(operation), scale);
}

at::Tensor add_low_rank_update(const at::Tensor& weight, const at::Tensor& left,
                               const at::Tensor& right, double scale) {
  as_matrix(weight).addmm_(as_matrix(left), right, 1, scale);
  return weight;
}

}  // namespace abreast::engine
