#include "train/layers/layers.h"
#include "train/layers/rnn_library.h"

namespace abreast::engine::layers {
namespace {

using Cell = Recurrence::Cell;

Recurrence read_form(Settings& settings, Cell cell) {
  settings.skip({"unroll", "use_cudnn", "implementation"});
  Recurrence form;
  form.cell = cell;
  form.activation = read_activation(settings, "activation", "tanh");
  if (cell != Cell::simple)
    form.gate_activation = read_activation(settings, "recurrent_activation", "sigmoid");
  form.reset_after = cell == Cell::gru && settings.flag("reset_after", true);
  form.zeroes_padding = settings.flag("zero_output_for_mask", false);
  form.returns_sequences = settings.flag("return_sequences", false);
  form.returns_states = settings.flag("return_state", false);
  return form;
}

// In the order that Recurrence takes them.
LayerBuilder::Values emit_inputs(LayerBuilder& layer, Recurrence& form, int64_t units) {
  Settings& settings = layer.settings();
  const Shape shape = layer.shape(layer.input());
  if (shape.size() != 2) {
    throw layer.error("it takes samples of shape (steps, features), not " + format_shape(shape));
  }
  LayerBuilder::Values inputs{
      emit_dropout(layer, layer.input(), settings.fraction("dropout", 0), {1, shape[1]})};
  form.has_mask = layer.mask().has_value();
  if (form.has_mask) {
    if (layer.shape(*layer.mask()) != Shape{shape[0]})
      throw layer.cannot_take({inputs[0], *layer.mask()});
    inputs.push_back(*layer.mask());
  }
  if (settings.flag("go_backwards", false)) {
    for (ValueId& input : inputs) input = layer.map([](X x) { return x.flip(1); }, input);
  }
  const double rate = settings.fraction("recurrent_dropout", 0);
  form.has_dropout = rate > 0;
  if (form.has_dropout) {
    const Shape factors{form.gates(), units};
    const ValueId ones =
        layer.map([=](X x) { return x.new_ones(batched(x.size(0), factors)); }, inputs[0]);
    inputs.push_back(emit_dropout(layer, ones, rate, factors));
  }
  const MaskedValues states = layer.keyword("initial_state");
  form.has_first_states = !states.empty();
  for (const MaskedValue& state : states) {
    if (states.size() != form.states() || layer.shape(state.value) != Shape{units}) {
      throw layer.error(
          fmt::format("its initial_state must be {} of shape ({},)", form.states(), units));
    }
    inputs.push_back(state.value);
  }
  return inputs;
}

bool has_standard_cell(const Recurrence& form) {
  return form.activation.name == "tanh" && form.gate_activation.name == "sigmoid" &&
         !form.has_dropout && (form.reset_after || form.cell == Cell::lstm);
}

bool is_fused(const Recurrence& form) {
  return has_standard_cell(form) && !form.has_first_states && !form.returns_states;
}

// Rounding would add up over the steps, except in cuDNN, which computes each in float32.
class RecurrentFunction final : public Function {
 public:
  explicit RecurrentFunction(const Recurrence& form)
      : Function(has_standard_cell(form) ? Body(std::bind_front(library_recurrence, form)) : form),
        uses_library_(has_standard_cell(form)) {}

  bool takes_half(c10::Device device) const override { return uses_library_ && device.is_cuda(); }

 private:
  bool uses_library_;
};

// Its last parameters are the states, with a row for each position of the batch. It goes on from
// those, unless it is given others, and leaves its last states there.
class Stateful final : public Operation {
 public:
  explicit Stateful(const Recurrence& form) : form_(form), inner_(with_states(form)) {}

  Tensors forward(Call& call, const Tensors& inputs) const override {
    const bool is_repeat = !call.statistics.empty();
    const Tensors rows = rows_of_states(call);
    for (size_t i = 0; !is_repeat && i < rows.size(); ++i)
      call.statistics.push_back(rows[i].clone());
    Tensors given = inputs;
    if (!form_.has_first_states)
      given.insert(given.end(), call.statistics.begin(), call.statistics.end());
    Call inner = inner_call(call);
    Tensors outputs = inner_.forward(inner, given);
    call.saved = std::move(inner.saved);
    for (size_t i = 0; !is_repeat && i < rows.size(); ++i) rows[i].copy_(outputs[1 + i]);
    if (!form_.returns_states) outputs.resize(1);
    return outputs;
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    Call inner = inner_call(call);
    Tensors gradients = inner_.backward(inner, output_gradients);
    gradients.resize(call.wants_gradient.size());
    return gradients;
  }

 private:
  static Recurrence with_states(Recurrence form) {
    form.has_first_states = form.returns_states = true;
    return form;
  }

  Tensors rows_of_states(const Call& call) const {
    const auto [begin, end] = call.step.positions;
    Tensors rows;
    for (const at::Tensor& state : std::span(call.parameters).last(form_.states())) {
      // The profiler also times batches that are larger than the model's.
      rows.push_back(end <= state.size(0) ? state.slice(0, begin, end)
                                          : state.new_zeros({end - begin, state.size(1)}));
    }
    return rows;
  }

  Call inner_call(Call call) const {
    call.parameters.resize(call.parameters.size() - form_.states());
    if (!form_.has_first_states)
      call.wants_gradient.resize(call.wants_gradient.size() + form_.states());
    return call;
  }

  Recurrence form_;
  RecurrentFunction inner_;
};

std::shared_ptr<Operation> fastest_operation(const Recurrence& form, int64_t units, bool has_bias) {
  if (is_fused(form)) {
    const auto cell = form.cell == Cell::gru ? kernels::RnnCell::gru : kernels::RnnCell::lstm;
    return std::make_shared<RnnStack>(
        RnnStack::Form{{{units, has_bias}}, form.returns_sequences, cell});
  }
  return std::make_shared<RecurrentFunction>(form);
}

ValueId recurrent_layer(LayerBuilder& layer, Cell cell) {
  Recurrence form = read_form(layer.settings(), cell);
  const int64_t units = layer.settings().positive("units");
  const bool has_bias = layer.settings().flag("use_bias", true);
  const LayerBuilder::Values inputs = emit_inputs(layer, form, units);
  const Shape shape = layer.shape(layer.input());
  const int64_t columns = form.gates() * units;
  LayerBuilder::Weights weights = layer.weights(
      {{"kernel", {shape[1], columns}, "glorot_uniform", true, "", "cell"},
       {"recurrent_kernel", {units, columns}, "orthogonal", true, "recurrent", "cell"},
       {"bias", form.reset_after ? Shape{2, columns} : Shape{columns}, "zeros", has_bias, "",
        "cell"}});
  if (cell == Cell::lstm && layer.settings().flag("unit_forget_bias", true) && has_bias) {
    layer.graph().parameters[weights.back()].initializer.ones = {units, 2 * units};
  }
  std::vector<Shape> shapes(form.returns_states ? 1 + form.states() : 1, Shape{units});
  if (form.returns_sequences) shapes.front() = {shape[0], units};
  const bool is_stateful = layer.settings().flag("stateful", false);
  for (int i = 0; is_stateful && std::cmp_less(i, form.states()); ++i)
    weights.push_back(layer.state(i, units));
  const LayerBuilder::Values outputs = layer.emit(
      is_stateful ? std::make_shared<Stateful>(form) : fastest_operation(form, units, has_bias),
      inputs, weights, shapes);
  for (const ValueId state : std::span(outputs).subspan(1)) layer.add_output({state});
  if (!form.returns_sequences) layer.set_mask(std::nullopt);
  if (is_stateful || !is_fused(form) || !form.has_mask || !form.zeroes_padding)
    return outputs.front();
  const auto zeroed = [=](const Tensors& x) {
    return x[0].mul(form.returns_sequences ? x[1].unsqueeze(-1) : x[1].slice(1, -1));
  };
  return layer.combine(zeroed, {outputs.front(), inputs[1]});
}

}  // namespace

Kinds recurrent() {
  const auto of = [](Cell cell) {
    return [=](LayerBuilder& layer) { return recurrent_layer(layer, cell); };
  };
  return {
      {"GRU", of(Cell::gru), Masks::keep,
       "It is fused with the default activations and `reset_after`, unless it has recurrent "
       "dropout or is stateful."},
      {"LSTM", of(Cell::lstm), Masks::keep,
       "It is fused with the default activations, unless it has recurrent dropout or is stateful."},
      {"SimpleRNN", of(Cell::simple), Masks::keep},
  };
}

}  // namespace abreast::engine::layers
