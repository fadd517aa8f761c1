#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "base/shape.h"

namespace abreast::engine {

// Numbers that an operation carries. They go to its device on first use, and stay there. Any thread
// may use them on the host.
class Constant {
 public:
  Constant(const Shape& shape, const std::vector<double>& values)
      : host_(at::empty(shape, at::kFloat)) {
    std::ranges::transform(values, host_.data_ptr<float>(),
                           [](double value) { return static_cast<float>(value); });
  }

  const at::Tensor& beside(const at::Tensor& other) const {
    if (other.is_cpu()) return host_;
    if (!on_device_.defined()) on_device_ = host_.to(other.device());
    return on_device_;
  }

 private:
  at::Tensor host_;
  mutable at::Tensor on_device_;
};

}  // namespace abreast::engine
