#pragma once

#include "runtime/executor/operation.h"

// at::linear, at::conv2d, at::gru and at::scaled_dot_product_attention on a CPU, by way of our
// kernels wherever those apply.
namespace abreast::engine {

at::Tensor fast_linear(const at::Tensor& x, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias);

std::tuple<at::Tensor, at::Tensor> fast_gru(const at::Tensor& x, const at::Tensor& state,
                                            at::TensorList weights, bool has_biases, int64_t layers,
                                            double dropout, bool training, bool is_bidirectional,
                                            bool is_batch_first);

at::Tensor fast_conv2d(const at::Tensor& x, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, at::IntArrayRef strides,
                       at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups);

at::Tensor fast_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                          std::optional<double> scale, bool groups_heads);

}  // namespace abreast::engine
