#pragma once

#include <functional>

#include "runtime/sharding/sharded_tensor.h"

namespace abreast::engine::sharding {

// Takes a parameter's gradients in place of autograd's own accumulation, so that the rank's terms
// are added up in a bucket and reduced once. The parameter's own hooks still come first.
class GradientSink {
 public:
  GradientSink() = default;
  GradientSink(const GradientSink&) = delete;
  GradientSink& operator=(const GradientSink&) = delete;
  virtual ~GradientSink() = default;

  // Whether it takes this backward pass's gradient. If not, autograd accumulates it.
  virtual bool accepts() { return true; }
  virtual bool is_only_rank() const = 0;
  // The rank's terms so far, for a kernel to add its own to.
  virtual at::Tensor terms() = 0;
  // The gradient is undefined if kernels have added all of it to terms(), or if there is none.
  virtual void add(const at::Tensor& gradient) = 0;
};

// The sink gets the leaf's gradients for as long as the returned handle lives.
[[nodiscard]] std::shared_ptr<void> divert_gradients(const at::Tensor& leaf,
                                                     std::shared_ptr<GradientSink> sink);

// Where a kernel may add this weight's gradient in place, in the backward pass that is running. It
// is undefined if anything else would need to see that gradient. A kernel that has not been given
// only this rank's rows computes the whole gradient, and may add that only if there is no other
// rank.
at::Tensor terms_for(const at::Tensor& weight, bool is_from_own_rows);

}  // namespace abreast::engine::sharding
