#include "train/modules/fast_layers.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/conv2d_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/linear_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>

#include <cmath>

#include "kernels/matrix.h"
#include "runtime/sharding/pieces.h"
#include "train/layers/conv_operation.h"
#include "train/layers/products.h"
#include "train/modules/attention.h"
#include "train/modules/differentiable.h"
#include "train/modules/rows.h"

namespace abreast::engine {
namespace {

namespace library = at::compositeimplicitautograd;

bool is_plain_weight(const at::Tensor& tensor) {
  return suits_cpu_kernels(tensor) && !tensor.key_set().has(sharding::kKey);
}

// A pooled one is gathered for each pass.
bool is_linear_weight(const at::Tensor& tensor) {
  return is_plain_weight(tensor) || (suits_cpu_kernels(tensor) && sharding::is_pooled(tensor) &&
                                     !sharding::is_used_in_pieces(tensor));
}

// The kernels take all of an input, or this rank's samples.
bool is_kernel_input(const at::Tensor& tensor) {
  return suits_cpu_kernels(tensor) && (is_plain_weight(tensor) || samples_of(tensor));
}

double flops_for(const at::Tensor& input, int64_t width, const at::Tensor& weight) {
  return 2 * static_cast<double>(input.numel()) / static_cast<double>(width) *
         static_cast<double>(weight.numel());
}

bool suits(const std::optional<at::Tensor>& bias, const at::Tensor& weight) {
  return !bias || !bias->defined() ||
         (is_linear_weight(*bias) && bias->is_contiguous() &&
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

at::Tensor transposed_copy(const at::Tensor& matrix) {
  at::Tensor copy = matrix.new_empty({matrix.size(1), matrix.size(0)});
  kernels::transpose({matrix.const_data_ptr<float>(), matrix.size(1)}, matrix.size(0),
                     matrix.size(1), {copy.data_ptr<float>(), matrix.size(0)});
  return copy;
}

// A convolution with its kernel as PyTorch has it: (filters, inputs, rows, columns). Moving the
// filters' axis is what LibTorch's copies are slow at.
class Conv2d final : public Operation {
 public:
  explicit Conv2d(ConvOperation::Form form) : inner_(std::move(form), nullptr) {}

  Tensors forward(Call& call, const Tensors& inputs) const override {
    call.parameters[0] = filters_last(call.parameters[0]);
    return inner_.forward(call, inputs);
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    const at::Tensor kernel = call.parameters[0] = filters_last(call.parameters[0]);
    const at::Tensor sum = call.gradients[0];
    if (sum.defined()) call.gradients[0] = kernel.new_zeros(kernel.sizes());
    Tensors gradients = inner_.backward(call, output_gradients);
    if (sum.defined()) {
      const at::Tensor by_input = call.gradients[0].movedim(2, 0).contiguous();
      sum.add_(transposed_copy(by_input.flatten(0, 2)).view_as(sum));
    }
    return gradients;
  }

 private:
  static at::Tensor filters_last(const at::Tensor& weight) {
    const bool has_channels_last = weight.is_contiguous(at::MemoryFormat::ChannelsLast);
    const at::Tensor stored = has_channels_last ? weight.movedim(1, -1) : weight.contiguous();
    const at::Tensor moved =
        transposed_copy(stored.flatten(1)).unflatten(0, stored.sizes().slice(1));
    return has_channels_last ? moved : moved.movedim(0, 2).contiguous();
  }

  ConvOperation inner_;
};

// A GPU's fused kernels have no rule, since their results include their random state.
at::Tensor fused_attention(const sharding::Placement& samples, const Tensors& query_key_value_mask,
                           double dropout, bool is_causal, std::optional<double> scale,
                           bool groups_heads) {
  const at::Tensor& mask = query_key_value_mask[3];
  sharding::RowAxes axes{0, 0, 0, std::nullopt};
  if (mask.defined() && mask.dim() == 4 && mask.size(0) > 1) axes.back() = 0;
  return sharding::by_rows(samples, query_key_value_mask, axes, [&](const Tensors& own) {
    std::optional<OwnRandomStream> stream;
    if (dropout > 0) stream.emplace(*samples.partition, own[0].device());
    return Tensors{library::scaled_dot_product_attention(
        own[0], own[1], own[2], own[3].defined() ? std::optional(own[3]) : std::nullopt, dropout,
        is_causal, scale, groups_heads)};
  })[0];
}

}  // namespace

bool suits_cpu_kernels(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && is_ordinary(tensor);
}

// The weights do not cross the boundary, so that their gradients can be added in place.
at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias) {
  const at::Tensor x = divided(input);
  // Any axis but the last may hold the rows, as the second does in a Transformer.
  const std::optional<sharding::Placement> rows = sharding::placement_of(x);
  const bool is_ours = is_linear_weight(weight) && weight.dim() == 2 && weight.is_contiguous() &&
                       weight.numel() >= kLeastKernelElements && suits_cpu_kernels(x) &&
                       (rows ? rows->axis + 1 < x.dim() : is_plain_weight(x)) && x.dim() > 1 &&
                       x.size(-1) == weight.size(1) && suits(bias, weight);
  if (!is_ours) return library::linear(x, weight, bias);
  static const auto linear = std::make_shared<const Linear>();
  OperationUse use{"linear", linear};
  use.plain = [](const Tensors& given) {
    return library::linear(given[0], given[1], given.size() > 2 ? given[2] : at::Tensor());
  };
  use.samples = rows;
  const auto on_rows = [&](const Tensors& own) {
    use.flops = flops_for(own[0], weight.size(1), weight);
    return Tensors{apply_differentiably(use, own[0], with_bias(weight, bias))};
  };
  const sharding::RowAxes axes{rows ? rows->axis : 0};
  return by_rows_if_any(rows, {x}, axes, on_rows, axes)[0];
}

// This applies only with the channels last, since callers may count on the result having the
// input's layout.
at::Tensor fast_conv2d(const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, at::IntArrayRef strides,
                       at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  const at::Tensor x = divided(input);
  const auto plain = [=, strides = strides.vec(), padding = padding.vec(),
                      dilation = dilation.vec()](const at::Tensor& images, const at::Tensor& kernel,
                                                 const std::optional<at::Tensor>& shift) {
    return library::conv2d(images, kernel, shift, strides, padding, dilation, groups);
  };
  const auto slides = [&](int axis) {
    return strides[axis] > 0 && padding[axis] >= 0 && padding[axis] < weight.size(2 + axis) &&
           x.size(2 + axis) + 2 * padding[axis] >= weight.size(2 + axis);
  };
  const bool is_ours =
      is_kernel_input(x) && is_plain_weight(weight) && x.dim() == 4 && weight.dim() == 4 &&
      groups == 1 && !x.is_contiguous() && x.is_contiguous(at::MemoryFormat::ChannelsLast) &&
      x.size(1) == weight.size(1) && dilation.equals({1, 1}) && strides.size() == 2 &&
      padding.size() == 2 && slides(0) && slides(1) && suits(bias, weight);
  if (!is_ours) return plain(x, weight, bias);
  const auto sliding =
      std::make_shared<Conv2d>(ConvOperation::Form{strides.vec(), padding.vec(), padding.vec()});
  OperationUse use{"conv2d", std::make_shared<ChannelsLast>(sliding)};
  use.plain = [=](const Tensors& given) {
    return plain(given[0], given[1], given.size() > 2 ? given[2] : at::Tensor());
  };
  use.samples = samples_of(x);
  const auto on_rows = [&](const Tensors& own) {
    use.flops = flops_for(own[0], x.size(1) * strides[0] * strides[1], weight);
    return Tensors{apply_differentiably(use, own[0], with_bias(weight, bias))};
  };
  return by_rows_if_any(use.samples, {x}, {0}, on_rows)[0];
}

at::Tensor fast_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                          std::optional<double> scale, bool groups_heads) {
  const auto has_heads = [&](const at::Tensor& x) {
    return is_kernel_input(x) && x.dim() == 4 && x.stride(3) == 1 && x.size(0) == query.size(0) &&
           x.size(1) == query.size(1) && x.size(3) == query.size(3);
  };
  const bool is_ours = has_heads(query) && has_heads(key) && has_heads(value) &&
                       key.size(2) == value.size(2) && !(mask && mask->defined()) && dropout == 0 &&
                       !is_library_faster();
  const std::optional<sharding::Placement> samples = samples_of(query);
  if (is_ours) {
    const auto attention =
        std::make_shared<const Attention>(scale.value_or(1 / std::sqrt(query.size(3))), is_causal);
    OperationUse use{"scaled_dot_product_attention", attention};
    use.plain = [=](const Tensors& given) { return attention->plain(given); };
    return by_rows_if_any(
        samples, {query, key, value}, {0},
        [&](const Tensors& own) {
          use.flops = 4 * static_cast<double>(own[0].numel() * key.size(2));
          return Tensors{apply_differentiably(use, own[0], {own[1], own[2]})};
        },
        {0}, sharding::Layouts::alike)[0];
  }
  const bool may_be_fused = samples && query.is_cuda() && query.dim() == 4 && key.dim() == 4 &&
                            value.dim() == 4 && key.size(0) == query.size(0) &&
                            value.size(0) == query.size(0);
  // Unfused attention has rules, and its dropout is the same under every plan.
  if (may_be_fused && (dropout == 0 || at::_fused_sdp_choice(query, key, value, mask, dropout,
                                                             is_causal, scale, groups_heads) !=
                                           static_cast<int64_t>(at::SDPBackend::math))) {
    return fused_attention(*samples, {query, key, value, mask.value_or(at::Tensor())}, dropout,
                           is_causal, scale, groups_heads);
  }
  return library::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale,
                                               groups_heads);
}

}  // namespace abreast::engine
