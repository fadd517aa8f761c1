// Operators that are linear, and so can leave a sum over the ranks for later. That lets a weight's
// gradient pass through whatever made the weight, and be reduced in its bucket.

#include "runtime/sharding/rule.h"

namespace abreast::engine::sharding {

void add_linear_rules(RuleTable& table) {
  table.linear("add sub rsub copy slice_scatter select_scatter", {.terms = {0, 1}});
  table.linear("cat stack zero", {.terms = {0}});
  table.linear("index_put _index_put_impl masked_fill", {.terms = {0, 2}});
  table.linear("index_add scatter_add", {.terms = {0, 3}});
  table.linear("where", {.terms = {1, 2}});
  table.linear("mul mm bmm mv dot", {.factors = {0, 1}});
  table.linear(
      "clone _to_copy neg div sum mean cumsum flip roll repeat tril triu index index_select gather "
      "slice_backward select_backward diagonal_backward unfold_backward embedding_dense_backward "
      "convolution_backward native_layer_norm_backward _weight_norm_interface_backward "
      "_softmax_backward_data _log_softmax_backward_data native_dropout_backward elu_backward "
      "gelu_backward hardtanh_backward leaky_relu_backward sigmoid_backward silu_backward "
      "softplus_backward tanh_backward threshold_backward upsample_bilinear2d_backward "
      "upsample_bicubic2d_backward",
      {.factors = {0}});
}

}  // namespace abreast::engine::sharding
