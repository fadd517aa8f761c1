#include "train/modules/operators.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/batch_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ctc_loss_compositeimplicitautograd_dispatch.h>
#include <torch/library.h>

#include <mutex>

#include "train/modules/dropout.h"
#include "train/modules/fast_layers.h"
#include "train/modules/recurrent_layers.h"
#include "train/modules/rows.h"

namespace abreast::engine {
namespace {

namespace library = at::compositeimplicitautograd;
using Optional = const std::optional<at::Tensor>&;

// Under --batch-norm local, each rank normalises its own rows.
at::Tensor batch_norm(const at::Tensor& x, Optional weight, Optional bias, Optional mean,
                      Optional variance, bool training, double momentum, double epsilon,
                      bool uses_cudnn) {
  const std::optional<sharding::Placement> rows = samples_of(x);
  if (!training || !rows || !rows->partition->mesh().has_local_batch_norm)
    return library::batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon,
                               uses_cudnn);
  const auto normalize = [&](const Tensors& own) {
    // A single value for each channel has no unbiased variance.
    const bool is_single = own[0].numel() == own[0].size(1);
    const at::Tensor y =
        library::batch_norm(is_single ? at::cat({own[0], own[0]}) : own[0], own[1], own[2], mean,
                            variance, true, momentum, epsilon, uses_cudnn);
    // The gradient of a narrowed tensor is a copy, which loses the channels-last layout.
    return Tensors{is_single ? y.narrow(0, 0, 1) : y};
  };
  const at::Tensor none;
  return sharding::by_rows(*rows, {x, weight.value_or(none), bias.value_or(none)},
                           {0, std::nullopt}, normalize)[0];
}

at::Tensor ctc_loss(const at::Tensor& log_probabilities, const at::Tensor& targets,
                    const at::Tensor& input_lengths, const at::Tensor& target_lengths,
                    int64_t blank, int64_t reduction, bool zero_infinity) {
  const std::optional<sharding::Placement> rows = sharding::placement_of(log_probabilities);
  if (!rows || rows->axis != 1 || log_probabilities.dim() != 3 || targets.dim() != 2) {
    return library::ctc_loss(log_probabilities, targets, sharding::whole(input_lengths, "ctc_loss"),
                             sharding::whole(target_lengths, "ctc_loss"), blank, reduction,
                             zero_infinity);
  }
  const auto each = [&](const Tensors& own) {
    const at::Tensor steps = rows->partition->own().empty() ? own[2].clamp_min(1) : own[2];
    return Tensors{library::ctc_loss(own[0], own[1], steps, own[3], blank, at::Reduction::None,
                                     zero_infinity)};
  };
  at::Tensor losses = sharding::by_rows(
      *rows, {log_probabilities, targets, input_lengths, target_lengths}, {1, 0}, each)[0];
  if (reduction == at::Reduction::None) return losses;
  if (reduction == at::Reduction::Sum) return losses.sum();
  return losses.div(target_lengths.clamp_min(1).to(losses.device())).mean();
}

void call_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

void with_divided_input(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& input = (*stack)[stack->size() - op.schema().arguments().size()];
  input = divided(input.toTensor());
  call_composite(op, stack);
}

// LibTorch reads the operands from `first` on before any operator has seen them.
template <size_t first>
void with_whole_operands(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (c10::IValue& argument : std::span(*stack).last(op.schema().arguments().size() - first)) {
    if (argument.isTensor()) argument = sharding::gather_differentiably(argument.toTensor());
  }
  call_composite(op, stack);
}

template <void (*kernel)(const c10::OperatorHandle&, torch::jit::Stack*)>
void add_boxed(torch::Library& kernels, std::initializer_list<const char*> names) {
  for (const char* name : names)
    kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
}

}  // namespace

// A composite operator can be overridden only for one key at a time. The last of these is reached
// in inference mode, which leaves out the others.
void take_over_operators() {
  static std::once_flag once;
  std::call_once(once, [] {
    for (const auto key :
         {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA, sharding::kKey}) {
      auto& kernels =
          *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);  // for good
      kernels.impl("batch_norm", batch_norm);
      kernels.impl("conv2d", fast_conv2d);
      kernels.impl("ctc_loss.Tensor", ctc_loss);
      kernels.impl("dropout", keyed_dropout);
      kernels.impl("dropout_", keyed_dropout_in_place);
      kernels.impl("linear", fast_linear);
      kernels.impl("scaled_dot_product_attention", fast_attention);
      add_boxed<recurrent_layer>(kernels,
                                 {"gru.input", "lstm.input", "rnn_relu.input", "rnn_tanh.input"});
      add_boxed<with_divided_input>(
          kernels, {"conv1d", "conv3d", "conv_transpose1d", "conv_transpose2d.input",
                    "conv_transpose3d.input", "matmul"});
      add_boxed<with_whole_operands<0>>(
          kernels, {"nanquantile", "nanquantile.scalar", "quantile", "quantile.scalar"});
      add_boxed<with_whole_operands<1>>(kernels, {"tensor_split.tensor_indices_or_sections"});
    }
  });
}

}  // namespace abreast::engine
