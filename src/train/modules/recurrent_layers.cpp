#include "train/modules/recurrent_layers.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/stack.h>

#include "runtime/sharding/batch_scope.h"
#include "train/layers/rnn_library.h"
#include "train/modules/differentiable.h"
#include "train/modules/fast_layers.h"
#include "train/modules/rows.h"

namespace abreast::engine {
namespace {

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
  OperationUse use{"gru", std::make_shared<RnnStack>(form)};
  use.plain = [form](const Tensors& given) {
    const c10::impl::IncludeDispatchKeyGuard not_ours(c10::DispatchKey::Tracer);
    return library_rnn(form, given.front(), {given.begin() + 1, given.end()});
  };
  use.flops =
      2.0 * static_cast<double>(x.size(0) * x.size(1) * (weights[0].numel() + weights[1].numel()));
  return apply_differentiably(use, x, converted);
}

// The arguments of a call, apart from its tensors. Those travel as one list: the input, the one or
// two initial states, and the weights. The results are the output and the last states.
struct RecurrentCall {
  const c10::OperatorHandle& op;
  size_t states = 1;
  bool has_biases = false;
  int64_t layers = 1;
  double dropout = 0;
  bool training = false;
  bool is_bidirectional = false;
  bool is_batch_first = false;

  int64_t batch_axis() const { return is_batch_first ? 0 : 1; }

  Tensors run_in_library(const Tensors& given) const {
    const at::TensorList tensors(given);
    torch::jit::Stack stack;
    torch::jit::push(stack, given[0],
                     states == 1 ? c10::IValue(given[1]) : tensors.slice(1, states),
                     tensors.slice(1 + states), has_biases, layers, dropout, training,
                     is_bidirectional, is_batch_first);
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
    Tensors results;
    for (const c10::IValue& result : stack) results.push_back(result.toTensor());
    return results;
  }

  // The kernel starts from zeros.
  bool suits_kernel(const Tensors& given) const {
    return op.schema().name() == "aten::gru" && std::ranges::all_of(given, suits_cpu_kernels) &&
           given[0].size(2) == given[2].size(1) && !given[1].requires_grad() &&
           !given[1].any().item<bool>();
  }

  Tensors run_on_kernel(const Tensors& given) const {
    const at::TensorList weights = at::TensorList(given).slice(2);
    const size_t count = has_biases ? 4 : 2;
    at::Tensor sequence = is_batch_first ? given[0] : given[0].transpose(0, 1);
    Tensors last;
    for (int64_t layer = 0; layer < layers; ++layer) {
      const at::Tensor input = sequence;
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

  // A batch that was divided along time, or not at all, is divided along its sequences here.
  std::optional<sharding::Placement> sequences_of(const at::Tensor& x) const {
    std::optional<sharding::Placement> placement = sharding::placement_of(x);
    if (placement && placement->axis == batch_axis()) return placement;
    const sharding::PartitionPtr batch =
        placement ? placement->partition : sharding::BatchScope::for_plain_inputs();
    const int64_t size = x.size(batch_axis());
    if (!batch || size < 2) return std::nullopt;
    return sharding::Placement{size == batch->size() ? batch : batch->scaled_to(size),
                               batch_axis()};
  }

  Tensors run(const Tensors& given) const {
    sharding::RowAxes axes(2 + states, 1);
    std::tie(axes.front(), axes.back()) = std::pair(batch_axis(), std::nullopt);
    const auto on_rows = [&](Tensors rows) {
      for (size_t i = 1; i <= states; ++i) rows[i] = rows[i].contiguous();  // as cuDNN needs
      return suits_kernel(rows) ? run_on_kernel(rows) : run_in_library(rows);
    };
    return by_rows_if_any(sequences_of(given[0]), given, axes, on_rows, {batch_axis(), 1});
  }

  // The dropout between the layers must see the whole batch's shape, to draw as one device does.
  Tensors run_layer_by_layer(const Tensors& given) const {
    RecurrentCall single = *this;
    std::tie(single.layers, single.dropout) = std::pair(1, 0);
    const int64_t directions = is_bidirectional ? 2 : 1;
    const auto weights = given.begin() + 1 + static_cast<int64_t>(states);
    const int64_t count = (given.end() - weights) / layers;
    Tensors results{given[0]};
    std::vector<Tensors> last(states);
    for (int64_t layer = 0; layer < layers; ++layer) {
      Tensors own{layer == 0 ? given[0] : at::dropout(results[0], dropout, training)};
      for (size_t i = 1; i <= states; ++i)
        own.push_back(given[i].narrow(0, layer * directions, directions));
      own.insert(own.end(), weights + layer * count, weights + (layer + 1) * count);
      results = single.run(own);
      for (size_t i = 0; i < states; ++i) last[i].push_back(results[1 + i]);
    }
    for (size_t i = 0; i < states; ++i) results[1 + i] = at::cat(last[i]);
    return results;
  }
};

}  // namespace

void recurrent_layer(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  Tensors tensors{arguments[0].toTensor()};
  if (!is_ordinary(tensors[0]) || tensors[0].dim() != 3) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    return;
  }
  const Tensors states =
      arguments[1].isTensor() ? Tensors{arguments[1].toTensor()} : arguments[1].toTensorVector();
  std::ranges::copy(states, std::back_inserter(tensors));
  std::ranges::copy(arguments[2].toTensorVector(), std::back_inserter(tensors));
  const RecurrentCall call{op,
                           states.size(),
                           arguments[3].toBool(),
                           arguments[4].toInt(),
                           arguments[5].toDouble(),
                           arguments[6].toBool(),
                           arguments[7].toBool(),
                           arguments[8].toBool()};
  const bool drops = call.training && call.dropout > 0 && call.layers > 1;
  const Tensors results = drops ? call.run_layer_by_layer(tensors) : call.run(tensors);
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace abreast::engine
