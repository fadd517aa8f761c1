#pragma once

#include "runtime/sharding/pooled_tensor.h"

// A table or a matrix that is too large to gather is used a few of its rows at a time, and its
// gradient is made and reduce-scattered in the same pieces.
namespace abreast::engine::sharding {

// Whether it is such a matrix, or the transpose of one.
bool is_used_in_pieces(const at::Tensor& weight);

// x.mm(weight), and at::embedding(). Autograd sees neither.
at::Tensor product_in_pieces(const at::Tensor& x, const at::Tensor& weight);
at::Tensor embedding_in_pieces(const at::Tensor& table, const at::Tensor& indices);

// Replaces the derivatives of mm, addmm and embedding for such weights.
void install_piecewise_gradients();

}  // namespace abreast::engine::sharding
