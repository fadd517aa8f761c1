#pragma once

// The three matrix products of a linear layer. Large ones on a CPU use our own kernel.

#include <ATen/core/Tensor.h>

namespace abreast::engine {

// With a smaller kernel, copying the operands into shape would cost more than ours gains.
inline constexpr int64_t kLeastKernelElements = 128 * 128;

// x * kernel, plus the bias if it is defined.
at::Tensor linear_forward(const at::Tensor& x, const at::Tensor& kernel, const at::Tensor& bias);
// sum += transpose(x) * dy
void add_kernel_gradient(const at::Tensor& sum, const at::Tensor& x, const at::Tensor& dy);
// x * transpose(kernel), plus the bias if it is defined.
at::Tensor product_with_transpose(const at::Tensor& x, const at::Tensor& kernel,
                                  const at::Tensor& bias = {});

// Gives a matrix the leading axes of `model`.
at::Tensor with_rows_of(const at::Tensor& model, const at::Tensor& matrix);

}  // namespace abreast::engine
