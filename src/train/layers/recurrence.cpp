#include "train/layers/recurrence.h"

#include <ATen/ops/stack.h>

namespace abreast::engine {
namespace {

using X = const at::Tensor&;

struct Stepper {
  const Recurrence& form;
  at::Tensor kernel;   // the recurrent one
  at::Tensor bias;     // of its product, in a GRU that resets after
  at::Tensor dropout;  // (batch, gates, units)

  // What the state adds to each of some gates.
  Tensors from_state(X h, Range gates) const {
    const int64_t units = kernel.size(0);
    if (dropout.defined() && gates.size() > 1) {
      Tensors parts;
      for (int64_t gate = gates.begin; gate < gates.end; ++gate) {
        parts.push_back(from_state(h, {gate, gate + 1})[0]);
      }
      return parts;
    }
    const auto columns = [&](X all) {
      return all.slice(-1, gates.begin * units, gates.end * units);
    };
    const at::Tensor kept = dropout.defined() ? h.mul(dropout.select(1, gates.begin)) : h;
    const at::Tensor product = kept.mm(columns(kernel));
    return (bias.defined() ? product.add(columns(bias)) : product).split(units, 1);
  }

  // Gates: update, reset, candidate.
  Tensors gru(const Tensors& x, X h) const {
    const Tensors s = from_state(h, {0, form.reset_after ? 3 : 2});
    const at::Tensor z = form.gate_activation.apply(x[0].add(s[0]));
    const at::Tensor r = form.gate_activation.apply(x[1].add(s[1]));
    const at::Tensor remembered = form.reset_after ? r.mul(s[2]) : from_state(r.mul(h), {2, 3})[0];
    const at::Tensor candidate = form.activation.apply(x[2].add(remembered));
    return {candidate.addcmul(z, h.sub(candidate))};
  }

  // Gates: input, forget, candidate, output.
  Tensors lstm(const Tensors& x, X h, X c) const {
    const Tensors s = from_state(h, {0, 4});
    const auto gate = [&](int i) { return form.gate_activation.apply(x[i].add(s[i])); };
    const at::Tensor carried =
        gate(1).mul(c).addcmul(gate(0), form.activation.apply(x[2].add(s[2])));
    return {gate(3).mul(form.activation.apply(carried)), carried};
  }

  Tensors next(X projected, const Tensors& states) const {
    const Tensors x = projected.chunk(form.gates(), 1);
    if (form.cell == Recurrence::Cell::gru) return gru(x, states[0]);
    if (form.cell == Recurrence::Cell::lstm) return lstm(x, states[0], states[1]);
    return {form.activation.apply(x[0].add(from_state(states[0], {0, 1})[0]))};
  }
};

}  // namespace

Tensors Recurrence::first_states(const Tensors& inputs, int64_t units) const {
  if (has_first_states) return {inputs.end() - static_cast<int64_t>(states()), inputs.end()};
  Tensors zeros(states(), inputs[0].new_zeros({inputs[0].size(0), units}));
  return zeros;
}

Tensors Recurrence::with_states(X result, Tensors last) const {
  if (!returns_states) last.clear();
  last.insert(last.begin(), result);
  return last;
}

int64_t Recurrence::gates() const {
  if (cell == Cell::simple) return 1;
  return cell == Cell::gru ? 3 : 4;
}

Tensors Recurrence::operator()(const Tensors& inputs, const Tensors& weights) const {
  Stepper stepper{*this, weights[1]};
  if (has_dropout) stepper.dropout = inputs[has_mask ? 2 : 1];
  at::Tensor projected = inputs[0].matmul(weights[0]);
  if (weights.size() > 2) {
    projected = projected.add(reset_after ? weights[2][0] : weights[2]);
    if (reset_after) stepper.bias = weights[2][1];
  }
  const Tensors counts = has_mask ? inputs[1].ne(0).unsqueeze(-1).unbind(1) : Tensors();
  Tensors states = first_states(inputs, weights[1].size(0));
  const at::Tensor zeros = states[0].new_zeros(states[0].sizes());
  Tensors outputs;
  for (X step : projected.unbind(1)) {
    Tensors next = stepper.next(step, states);
    at::Tensor output = next[0];
    if (has_mask) {
      X is_real = counts[outputs.size()];
      output = output.where(is_real, zeroes_padding || outputs.empty() ? zeros : outputs.back());
      for (size_t i = 0; i < next.size(); ++i) next[i] = next[i].where(is_real, states[i]);
    }
    if (!returns_sequences && !outputs.empty()) outputs.back().reset();
    outputs.push_back(output);
    states = std::move(next);
  }
  return with_states(returns_sequences ? at::stack(outputs, 1) : outputs.back(), states);
}

}  // namespace abreast::engine
