#include "train/modules/fast_layers.h"

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/linear_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "train/layers/conv_operation.h"
#include "train/layers/products.h"
#include "train/layers/rnn_stack.h"
#include "train/modules/attention.h"
#include "train/modules/differentiable.h"
#include "train/modules/replica_context.h"

namespace abreast::engine {
namespace {

namespace library = at::compositeimplicitautograd;

// Dense float32 in host memory, with no subclass, mode or transform in between.
bool is_plain(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kOthers({Key::Python, Key::Functionalize, Key::FuncTorchBatched,
                                         Key::FuncTorchGradWrapper,
                                         Key::FuncTorchDynamicLayerFrontMode, Key::Tracer});
  return ReplicaScope::current() != nullptr && tensor.is_cpu() &&
         tensor.scalar_type() == at::kFloat && tensor.layout() == at::kStrided &&
         !tensor.is_nested() &&
         !(tensor.key_set() | c10::impl::tls_local_dispatch_key_set().included_).has_any(kOthers) &&
         tensor.numel() > 0 && !tensor._fw_grad(0).defined();
}

bool suits(const std::optional<at::Tensor>& bias, const at::Tensor& weight) {
  return !bias || !bias->defined() ||
         (is_plain(*bias) && bias->is_contiguous() &&
          bias->sizes() == at::IntArrayRef{weight.size(0)});
}

Tensors with_bias(const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
  return bias && bias->defined() ? Tensors{weight, *bias} : Tensors{weight};
}

// MKL keeps its fastest code for Intel's processors, and there it beats ours.
bool is_library_faster() {
#ifdef __x86_64__
  return at::hasMKL() && __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Dense, with its kernel as PyTorch has it: (outputs, inputs).
class Linear final : public Operation {
 public:
  Tensors forward(Call& call, const Tensors& inputs) const override {
    const at::Tensor& weight = call.parameters[0];
    const at::Tensor x = inputs[0].reshape({-1, weight.size(1)});
    call.saved = {x};
    const at::Tensor bias = call.parameters.size() > 1 ? call.parameters[1] : at::Tensor();
    return {with_rows_of(inputs[0], is_library_faster() ? library::linear(x, weight, bias)
                                                        : product_with_transpose(x, weight, bias))};
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    const at::Tensor& weight = call.parameters[0];
    const at::Tensor dy = output_gradients[0].reshape({-1, weight.size(0)});
    if (call.gradients[0].defined() && is_library_faster()) {
      call.gradients[0].addmm_(dy.t(), call.saved[0]);
    } else if (call.gradients[0].defined()) {
      add_kernel_gradient(call.gradients[0], dy, call.saved[0]);
    }
    if (call.gradients.size() > 1 && call.gradients[1].defined()) call.gradients[1].add_(dy.sum(0));
    if (!call.wants_gradient[0]) return Tensors(1);
    return {with_rows_of(output_gradients[0],
                         is_library_faster() ? dy.mm(weight) : linear_forward(dy, weight, {}))};
  }
};

// From PyTorch's rows (reset, update, candidate) to Keras' columns (update, reset, candidate).
at::Tensor gates_as_columns(const at::Tensor& rows) {
  const Tensors gates = rows.chunk(3);
  return at::cat({gates[1], gates[0], gates[2]}).t().contiguous();
}

// One layer in one direction, on (samples, steps, inputs).
at::Tensor gru_layer(const at::Tensor& x, at::TensorList weights) {
  Tensors converted{gates_as_columns(weights[0]), gates_as_columns(weights[1])};
  if (weights.size() > 2) converted.push_back(gates_as_columns(at::stack(weights.slice(2), 1)));
  const RnnStack::Form form{{{weights[1].size(1), weights.size() > 2}}, /*return_sequences=*/true};
  OperationUse use{std::make_shared<RnnStack>(form)};
  use.plain = [form](const Tensors& given) {
    const c10::impl::IncludeDispatchKeyGuard not_ours(c10::DispatchKey::Tracer);
    return library_rnn(form, given.front(), {given.begin() + 1, given.end()});
  };
  return apply_differentiably(use, x, converted);
}

}  // namespace

at::Tensor fast_linear(const at::Tensor& x, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias) {
  const bool is_ours = is_plain(x) && is_plain(weight) && weight.dim() == 2 &&
                       weight.is_contiguous() && x.dim() > 1 && x.size(-1) == weight.size(1) &&
                       weight.numel() >= kLeastKernelElements && suits(bias, weight);
  if (!is_ours) return library::linear(x, weight, bias);
  static const auto linear = std::make_shared<const Linear>();
  OperationUse use{linear};
  use.plain = [](const Tensors& given) {
    return library::linear(given[0], given[1], given.size() > 2 ? given[2] : at::Tensor());
  };
  return apply_differentiably(use, x, with_bias(weight, bias));
}

// This applies only with the channels last, since callers may count on the result having the
// input's layout.
at::Tensor fast_conv2d(const at::Tensor& x, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, at::IntArrayRef strides,
                       at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  const auto plain = [=, strides = strides.vec(), padding = padding.vec(),
                      dilation = dilation.vec()](const at::Tensor& input, const at::Tensor& kernel,
                                                 const std::optional<at::Tensor>& shift) {
    return library::conv2d(input, kernel, shift, strides, padding, dilation, groups);
  };
  const auto slides = [&](int axis) {
    return strides[axis] > 0 && padding[axis] >= 0 && padding[axis] < weight.size(2 + axis) &&
           x.size(2 + axis) + 2 * padding[axis] >= weight.size(2 + axis);
  };
  const bool is_ours =
      is_plain(x) && is_plain(weight) && x.dim() == 4 && weight.dim() == 4 && groups == 1 &&
      !x.is_contiguous() && x.is_contiguous(at::MemoryFormat::ChannelsLast) &&
      x.size(1) == weight.size(1) && dilation.equals({1, 1}) && strides.size() == 2 &&
      padding.size() == 2 && slides(0) && slides(1) && suits(bias, weight);
  if (!is_ours) return plain(x, weight, bias);
  const auto sliding = std::make_shared<ConvOperation>(
      ConvOperation::Form{strides.vec(), padding.vec(), padding.vec()}, nullptr);
  OperationUse use{std::make_shared<ChannelsLast>(sliding)};
  use.plain = [=](const Tensors& given) {
    return plain(given[0], given[1].permute({3, 2, 0, 1}),
                 given.size() > 2 ? given[2] : at::Tensor());
  };
  return apply_differentiably(use, x, with_bias(weight.permute({2, 3, 1, 0}).contiguous(), bias));
}

std::tuple<at::Tensor, at::Tensor> fast_gru(const at::Tensor& x, const at::Tensor& state,
                                            at::TensorList weights, bool has_biases, int64_t layers,
                                            double dropout, bool training, bool is_bidirectional,
                                            bool is_batch_first) {
  // The kernel starts from zeros.
  if (!is_plain(x) || !std::ranges::all_of(weights, is_plain) || x.dim() != 3 ||
      x.size(2) != weights[0].size(1) || state.requires_grad() || state.any().item<bool>()) {
    return library::gru(x, state, weights, has_biases, layers, dropout, training, is_bidirectional,
                        is_batch_first);
  }
  const size_t count = has_biases ? 4 : 2;
  at::Tensor sequence = is_batch_first ? x : x.transpose(0, 1);
  Tensors last;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const at::Tensor input = layer == 0 ? sequence : at::dropout(sequence, dropout, training);
    sequence = gru_layer(input, weights.slice(last.size() * count, count));
    last.push_back(sequence.select(1, -1));
    if (!is_bidirectional) continue;
    const at::Tensor backwards =
        gru_layer(input.flip(1), weights.slice(last.size() * count, count));
    last.push_back(backwards.select(1, -1));
    sequence = at::cat({sequence, backwards.flip(1)}, 2);
  }
  // Callers may count on LibTorch's layout for a view.
  return {is_batch_first ? sequence : sequence.transpose(0, 1).contiguous(), at::stack(last)};
}

at::Tensor fast_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                          std::optional<double> scale, bool groups_heads) {
  const auto has_heads = [&](const at::Tensor& x) {
    return is_plain(x) && x.dim() == 4 && x.stride(3) == 1 && x.size(0) == query.size(0) &&
           x.size(1) == query.size(1) && x.size(3) == query.size(3);
  };
  const bool is_ours = has_heads(query) && has_heads(key) && has_heads(value) &&
                       key.size(2) == value.size(2) && !(mask && mask->defined()) && dropout == 0 &&
                       !is_library_faster();
  if (!is_ours) {
    return library::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale,
                                                 groups_heads);
  }
  const auto attention =
      std::make_shared<const Attention>(scale.value_or(1 / std::sqrt(query.size(3))), is_causal);
  OperationUse use{attention};
  use.plain = [=](const Tensors& given) { return attention->plain(given); };
  return apply_differentiably(use, query, {key, value});
}

}  // namespace abreast::engine
