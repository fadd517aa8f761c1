#include "train/modules/attention.h"

#include <ATen/ops/empty_like.h>

#include <cmath>

#include "kernels/attention.h"
#include "runtime/device/threads.h"

namespace abreast::engine {
namespace {

// Heads are numbered through all the samples.
kernels::Rows<float> rows_of(const at::Tensor& tensor, int64_t head) {
  if (!tensor.defined()) return {};
  const int64_t place =
      head / tensor.size(1) * tensor.stride(0) + head % tensor.size(1) * tensor.stride(1);
  return {tensor.data_ptr<float>() + place, tensor.stride(2)};
}

using Visit = std::function<void(int64_t number, const kernels::AttentionHead&, float* scratch)>;

void for_each_head(const Call& call, double scale, bool is_causal, const Visit& visit) {
  const at::Tensor& query = call.saved[0];
  const at::Tensor& key = call.parameters[0];
  const Parts parts(query.size(0) * query.size(1), /*least_size=*/1);
  const at::Tensor scratch =
      query.new_empty({parts.count(), kernels::attention_scratch_size(key.size(2), key.size(3))});
  parts.run([&](int64_t part, Range heads) {
    for (int64_t i = heads.begin; i < heads.end; ++i) {
      visit(i,
            {query.size(2), key.size(2), key.size(3), static_cast<float>(scale), is_causal,
             rows_of(query, i).read_only(), rows_of(key, i).read_only(),
             rows_of(call.parameters[1], i).read_only()},
            scratch.data_ptr<float>() + part * scratch.size(1));
    }
  });
}

// In the query's order of axes, as LibTorch's results are, if that has the width last.
at::Tensor laid_out_like(const at::Tensor& query) {
  at::Tensor result = at::empty_like(query);
  return result.stride(3) == 1 ? result : query.new_empty(query.sizes());
}

}  // namespace

Tensors Attention::forward(Call& call, const Tensors& inputs) const {
  call.saved = {inputs[0]};
  const at::Tensor output = laid_out_like(inputs[0]);
  for_each_head(call, scale_, is_causal_, [&](int64_t i, const auto& head, float* scratch) {
    kernels::attend(head, rows_of(output, i), scratch);
  });
  return {output};
}

Tensors Attention::backward(Call& call, const Tensors& output_gradients) const {
  const at::Tensor& given = output_gradients[0];
  const at::Tensor dy = given.stride(3) == 1 ? given : given.contiguous();
  const at::Tensor dx = laid_out_like(call.saved[0]);
  for_each_head(call, scale_, is_causal_, [&](int64_t i, const auto& head, float* scratch) {
    kernels::attend_backward(
        head, rows_of(dy, i).read_only(),
        {rows_of(dx, i), rows_of(call.gradients[0], i), rows_of(call.gradients[1], i)}, scratch);
  });
  return {dx};
}

at::Tensor Attention::plain(const Tensors& query_key_value) const {
  at::Tensor scores = query_key_value[0].matmul(query_key_value[1].mT()).mul(scale_);
  if (is_causal_) scores = scores.add(scores.new_full(scores.sizes().slice(2), -INFINITY).triu(1));
  return scores.softmax(-1).matmul(query_key_value[2]);
}

}  // namespace abreast::engine
