#include "train/layers/rnn_library.h"

#include <ATen/autocast_mode.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/lstm.h>
#include <c10/core/GradMode.h>

namespace abreast::engine {
namespace {

// Autocast itself would run cuDNN's RNNs in float16 even when it is set to bfloat16. Without
// cuDNN's kernels for that type, float32 is the faster.
at::ScalarType rnn_type(const at::Tensor& input) {
  if (!input.is_cuda() || !at::autocast::is_autocast_enabled(at::kCUDA)) return input.scalar_type();
  const at::ScalarType half = at::autocast::get_autocast_dtype(at::kCUDA);
  const bool has_kernels =
      half == at::kHalf || at::detail::getCUDAHooks().supportsBFloat16RNNWithCuDNN();
  return has_kernels ? half : at::kFloat;
}

// From Keras' columns to cuDNN's rows. A GRU's gates go from (update, reset, candidate) to (reset,
// update, candidate).
at::Tensor gates_as_rows(const at::Tensor& matrix, bool is_gru) {
  if (!is_gru) return matrix.t();
  const Tensors gates = matrix.t().chunk(3);
  return at::cat({gates[1], gates[0], gates[2]});
}

// The four arrays that LibTorch takes, as views of one buffer in cuDNN's order. LibTorch then hands
// that buffer to cuDNN as it is; any other arrangement it would copy, with a warning.
Tensors library_weights(at::TensorList weights, bool is_gru, at::ScalarType type) {
  const int64_t rows = weights[0].size(1);
  Tensors parts{gates_as_rows(weights[0], is_gru).flatten(),
                gates_as_rows(weights[1], is_gru).flatten()};
  const int64_t biases = weights.size() > 2 ? weights[2].numel() : 0;
  if (biases > 0) parts.push_back(gates_as_rows(weights[2].view({-1, rows}), is_gru).t().flatten());
  if (biases < 2 * rows) parts.push_back(weights[0].new_zeros({2 * rows - biases}));
  const Tensors views = at::cat(parts).to(type).split_with_sizes(
      {weights[0].numel(), weights[1].numel(), rows, rows});
  return {views[0].view({rows, -1}), views[1].view({rows, -1}), views[2], views[3]};
}

// On (batch, steps, features). A GRU has one state and an LSTM two. Returns the outputs, and then
// the last states.
Tensors library_layer(const at::Tensor& input, Tensors states, at::TensorList weights) {
  const at::ScalarType type = rnn_type(input);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor sequence = input.transpose(0, 1).to(type).contiguous();
  for (at::Tensor& state : states) state = state.to(type).contiguous().unsqueeze(0);
  const bool is_gru = states.size() == 1;
  const Tensors arranged = library_weights(weights, is_gru, type);
  const auto run = [&](const auto& function, const auto& first_states) {
    return function(sequence, first_states, arranged, /*has_biases=*/true, /*num_layers=*/1,
                    /*dropout=*/0.0, /*train=*/c10::GradMode::is_enabled(),
                    /*bidirectional=*/false, /*batch_first=*/false);
  };
  if (is_gru) {
    const auto [outputs, h] = run(at::_ops::gru_input::call, states[0]);
    return {outputs.transpose(0, 1), h[0]};
  }
  const auto [outputs, h, c] = run(at::_ops::lstm_input::call, states);
  return {outputs.transpose(0, 1), h[0], c[0]};
}

at::Tensor steps_at(const at::Tensor& sequence, const at::Tensor& indices) {
  return sequence.gather(1, indices.unsqueeze(2).expand({-1, -1, sequence.size(2)}));
}

// cuDNN would want the lengths on the host. So the real steps move to the front, where what follows
// cannot reach them, and each step then takes the output of the last real one.
class Compaction {
 public:
  explicit Compaction(const at::Tensor& mask)
      : is_real_(mask.ne(0)),
        order_(is_real_.logical_not().to(at::kByte).argsort(/*stable=*/true, 1)),
        taken_(is_real_.cumsum(1)) {}

  at::Tensor compact(const at::Tensor& sequence) const { return steps_at(sequence, order_); }
  // (batch, steps, 1), after compact().
  at::Tensor padding() const { return is_real_.gather(1, order_).logical_not().unsqueeze(2); }
  at::Tensor has_real_steps() const { return taken_.slice(1, -1).gt(0); }

  at::Tensor spread(const at::Tensor& outputs, bool all_steps, bool zeroes_padding = false) const {
    const auto wanted = [&](const at::Tensor& steps) { return steps.slice(1, all_steps ? 0 : -1); };
    const at::Tensor taken = wanted(taken_);
    const at::Tensor shows = zeroes_padding ? wanted(is_real_) : taken.gt(0);
    const at::Tensor result = steps_at(outputs, taken.sub(1).clamp_min(0)).mul(shows.unsqueeze(2));
    return all_steps ? result : result.squeeze(1);
  }

 private:
  at::Tensor is_real_;
  at::Tensor order_;
  at::Tensor taken_;  // the number of real steps so far
};

// An LSTM's cell state is not among its outputs. So padding gets one more feature, which shuts the
// input gate and opens the forget gate, and the state comes through it unchanged.
void hold_cell_state(at::Tensor& input, Tensors& weights, const at::Tensor& padding) {
  constexpr double kSaturating = 1e4;
  input = at::cat({input.masked_fill(padding, 0), padding.to(input.scalar_type())}, 2);
  const at::Tensor gates = weights[0].new_zeros({4, weights[1].size(0)});
  gates[0].fill_(-kSaturating);
  gates[1].fill_(kSaturating);
  weights[0] = at::cat({weights[0], gates.view({1, -1})});
}

}  // namespace

at::Tensor library_rnn(const RnnStack::Form& form, const at::Tensor& input,
                       const Tensors& parameters, const at::Tensor& mask) {
  const std::optional<Compaction> real =
      mask.defined() ? std::optional(Compaction(mask)) : std::nullopt;
  Tensors results{real ? real->compact(input) : input};
  auto parameter = parameters.begin();
  for (const auto& [units, has_bias] : form.layers) {
    const at::TensorList weights(&*parameter, has_bias ? 3 : 2);
    const Tensors states(form.cell == kernels::RnnCell::lstm ? 2 : 1,
                         input.new_zeros({input.size(0), units}));
    results = library_layer(results[0], states, weights);
    parameter += std::ssize(weights);
  }
  if (real) return real->spread(results[0], form.return_sequences);
  return results[form.return_sequences ? 0 : 1];
}

Tensors library_recurrence(const Recurrence& form, const Tensors& inputs, const Tensors& weights) {
  const Tensors states = form.first_states(inputs, weights[1].size(0));
  if (!form.has_mask) {
    const Tensors results = library_layer(inputs[0], states, weights);
    return form.with_states(results[form.returns_sequences ? 0 : 1],
                            {results.begin() + 1, results.end()});
  }
  const Compaction real(inputs[1]);
  at::Tensor input = real.compact(inputs[0]);
  Tensors extended = weights;
  if (form.cell == Recurrence::Cell::lstm && form.returns_states)
    hold_cell_state(input, extended, real.padding());
  Tensors results = library_layer(input, states, extended);
  if (form.returns_states)
    results[1] =
        real.spread(results[0], /*all_steps=*/false).where(real.has_real_steps(), states[0]);
  return form.with_states(real.spread(results[0], form.returns_sequences, form.zeroes_padding),
                          {results.begin() + 1, results.end()});
}

}  // namespace abreast::engine
