#include <ATen/ops/cat.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/lstm.h>
#include <c10/core/GradMode.h>

#include "train/layers/rnn_stack.h"

namespace abreast::engine {
namespace {

// From Keras' columns (update, reset, candidate) to cuDNN's rows (reset, update, candidate).
at::Tensor gates_as_rows(const at::Tensor& matrix) {
  const Tensors gates = matrix.t().chunk(3);
  return at::cat({gates[1], gates[0], gates[2]});
}

// The four arrays that at::gru takes, as views of one buffer in cuDNN's order. LibTorch then
// hands that buffer to cuDNN as it is; any other arrangement it would copy, with a warning.
Tensors library_weights(const at::Tensor& kernel, const at::Tensor& recurrent,
                        const at::Tensor& bias) {
  const int64_t rows = kernel.size(1);
  const Tensors views =
      at::cat({gates_as_rows(kernel).flatten(), gates_as_rows(recurrent).flatten(),
               gates_as_rows(bias).t().flatten()})
          .split_with_sizes({kernel.numel(), recurrent.numel(), rows, rows});
  return {views[0].view({rows, -1}), views[1].view({rows, -1}), views[2], views[3]};
}

at::Tensor steps_at(const at::Tensor& sequence, const at::Tensor& indices) {
  return sequence.gather(1, indices.unsqueeze(2).expand({-1, -1, sequence.size(2)}));
}

// cuDNN would want the lengths on the host. So the real steps move to the front, where what follows
// cannot reach them, and each step then takes the output of the last real one.
at::Tensor masked_rnn(const RnnStack::Form& form, const at::Tensor& input,
                      const Tensors& parameters, const at::Tensor& mask) {
  const at::Tensor order = mask.eq(0).to(at::kByte).argsort(/*stable=*/true, 1);
  const at::Tensor outputs = library_rnn({form.layers, /*return_sequences=*/true, form.cell},
                                         steps_at(input, order), parameters);
  at::Tensor taken = mask.ne(0).cumsum(1);
  if (!form.return_sequences) taken = taken.slice(1, -1);
  const at::Tensor result =
      steps_at(outputs, taken.sub(1).clamp_min(0)).mul(taken.gt(0).unsqueeze(2));
  return form.return_sequences ? result : result.squeeze(1);
}

}  // namespace

Tensors library_lstm(const at::Tensor& sequence, const Tensors& states, at::TensorList weights) {
  const int64_t rows = weights[0].size(1);
  const at::Tensor no_bias = weights[0].new_zeros({rows});
  // As for a GRU, views of one buffer.
  const Tensors views = at::cat({weights[0].t().flatten(), weights[1].t().flatten(),
                                 weights.size() > 2 ? weights[2] : no_bias, no_bias})
                            .split_with_sizes({weights[0].numel(), weights[1].numel(), rows, rows});
  const auto [outputs, h, c] = at::lstm(
      sequence.contiguous(),
      {states[0].contiguous().unsqueeze(0), states[1].contiguous().unsqueeze(0)},
      {views[0].view({rows, -1}), views[1].view({rows, -1}), views[2], views[3]},
      /*has_biases=*/true, /*num_layers=*/1, /*dropout=*/0, /*train=*/c10::GradMode::is_enabled(),
      /*bidirectional=*/false, /*batch_first=*/false);
  return {outputs, h[0], c[0]};
}

at::Tensor library_rnn(const RnnStack::Form& form, const at::Tensor& input,
                       const Tensors& parameters, const at::Tensor& mask) {
  if (mask.defined()) return masked_rnn(form, input, parameters, mask);
  at::Tensor sequence = input.transpose(0, 1);  // cuDNN works time-major
  at::Tensor last;
  auto parameter = parameters.begin();
  for (const auto& [units, has_bias] : form.layers) {
    if (form.cell == kernels::RnnCell::lstm) {
      const at::TensorList weights(&*parameter, has_bias ? 3 : 2);
      const Tensors results =
          library_lstm(sequence, Tensors(2, input.new_zeros({input.size(0), units})), weights);
      std::tie(sequence, last) = std::pair(results[0], results[1].unsqueeze(0));
      parameter += std::ssize(weights);
      continue;
    }
    const at::Tensor& kernel = *parameter++;
    const at::Tensor& recurrent = *parameter++;
    const at::Tensor bias = has_bias ? *parameter++ : kernel.new_zeros({2, 3 * units});
    std::tie(sequence, last) =
        at::gru(sequence, input.new_zeros({1, input.size(0), units}),
                library_weights(kernel, recurrent, bias), /*has_biases=*/true, /*num_layers=*/1,
                /*dropout=*/0, /*train=*/c10::GradMode::is_enabled(), /*bidirectional=*/false,
                /*batch_first=*/false);
  }
  return form.return_sequences ? sequence.transpose(0, 1) : last.squeeze(0);
}

}  // namespace abreast::engine
