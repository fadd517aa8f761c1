#pragma once

#include "runtime/executor/operation.h"

// at::linear, at::conv2d and at::scaled_dot_product_attention, by way of our kernels wherever those
// apply. The choice depends only on the whole batch, so every rank makes the same one.
namespace abreast::engine {

// Whether it is an ordinary float32 tensor in host memory.
bool suits_cpu_kernels(const at::Tensor& tensor);

at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias);

at::Tensor fast_conv2d(const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, at::IntArrayRef strides,
                       at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups);

at::Tensor fast_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                          std::optional<double> scale, bool groups_heads);

}  // namespace abreast::engine
