#include "kernels/rnn.h"

#include <algorithm>
#include <utility>

#include "base/shape.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rnn.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/product-inl.h"
#include "kernels/rnn_gates-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

using Layer = RnnLayout::Layer;

// One matrix for each time step.
template <typename T>
struct Sequence {
  T* data = nullptr;
  int64_t step_stride = 0;
  int64_t row_stride = 0;

  Rows<T> operator[](int64_t step) const { return {data + step * step_stride, row_stride}; }
  Rows<T> before(int64_t step) const { return step > 0 ? (*this)[step - 1] : Rows<T>(); }
  Sequence<const T> read_only() const { return {data, step_stride, row_stride}; }
};

template <typename T>
Sequence<T> time_major(T* data, int64_t rows, int64_t width) {
  return {data, rows * width, width};
}

template <typename T>
Sequence<T> batch_major(T* data, int64_t steps, int64_t width) {
  return {data, width, steps * width};
}

// What a tile saves of one layer: every step's state, then what every step's gates keep.
template <typename T>
struct Saved {
  Saved(const Layer& layer, int64_t steps, int64_t rows, T* tile)
      : states(time_major(tile + layer.saved * rows, rows, layer.width)),
        gates(time_major(states[steps].data, rows, layer.saved_columns())) {}

  Sequence<T> states;
  Sequence<T> gates;
};

void copy_rows(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
  for (int64_t row = 0; row < rows; ++row) std::copy_n(from[row], columns, to[row]);
}

// Some steps of a sequence as one matrix, by way of `room` if their rows are not evenly spaced.
Rows<const float> joined(Sequence<const float> sequence, Range steps, int64_t rows, int64_t columns,
                         float* room) {
  if (steps.size() == 1 || sequence.step_stride == rows * sequence.row_stride)
    return sequence[steps.begin];
  const auto copy = time_major(room, rows, columns);
  for (int64_t t = 0; t < steps.size(); ++t)
    copy_rows(sequence[steps.begin + t], rows, columns, copy[t]);
  return copy[0].read_only();
}

// With few samples, what does not depend on the state is done for a span of steps at once, so that
// each pass over a matrix still serves a tile's worth of rows.
int64_t span_for(int64_t rows) {
  return kRnnTile / rows;
}

// result = values * matrix + the bias in the matrix's last row.
void project(const Layer& layer, int64_t rows, Rows<const float> values, int64_t depth,
             const float* matrix, Rows<float> result) {
  multiply({.rows = rows,
            .depth = values.data == nullptr ? 0 : depth,
            .columns = layer.columns(),
            .left = as_is(values),
            .right = {matrix, layer.stride},
            .addend = {matrix + depth * layer.stride, 0},
            .result = result});
}

// Adds to some rows of the gradient of a packed matrix.
void add_gradient(const Layer& layer, Strided left, int64_t count, Rows<const float> gradient,
                  int64_t rows, float* sum) {
  multiply({.rows = count,
            .depth = rows,
            .columns = layer.columns(),
            .left = left,
            .right = gradient,
            .addend = {sum, layer.stride},
            .result = {sum, layer.stride}});
}

// Those of the gates' gradients that belong to the recurrent product.
Rows<const float> of_state(const Layer& layer, Rows<const float> gradients) {
  return gradients.from(0, 4 * layer.width - layer.columns());
}

// Of a layer's matrices and biases, from the gradients of the gates in a span of steps.
void add_weight_gradients(const Layer& layer, Range span, int64_t rows, Rows<const float> inputs,
                          Sequence<const float> states, Sequence<const float> gates,
                          float* packed) {
  static constexpr float kOne = 1;
  const int64_t all = rows * span.size();
  float* const kernel = packed + layer.kernel;
  float* const recurrent = packed + layer.recurrent;
  add_gradient(layer, transposed(inputs), layer.inputs, gates[0], all, kernel);
  add_gradient(layer, {.data = &kOne}, 1, gates[0], all, kernel + layer.inputs * layer.stride);
  if (layer.cell == RnnCell::gru)
    add_gradient(layer, {.data = &kOne}, 1, of_state(layer, gates[0]), all,
                 recurrent + layer.units * layer.stride);
  const int64_t skipped = span.begin == 0 ? 1 : 0;  // the first step had no state
  if (span.size() == skipped) return;
  add_gradient(layer, transposed(states[span.begin + skipped - 1]), layer.units,
               of_state(layer, gates[skipped]), all - skipped * rows, recurrent);
}

// The gradient of project()'s values, plus `addend`.
void project_back(const Layer& layer, int64_t rows, Rows<const float> gradient, int64_t depth,
                  const float* matrix_transposed, Rows<const float> addend, Rows<float> result) {
  multiply({.rows = rows,
            .depth = layer.columns(),
            .columns = padded(depth),
            .left = as_is(gradient),
            .right = {matrix_transposed, spread(depth)},
            .addend = addend,
            .result = result});
}

void forward_tile(const RnnLayout& layout, const RnnForward& tile) {
  const int64_t rows = tile.samples;
  const int64_t steps = layout.steps;
  const int64_t span = span_for(rows);
  auto inputs = batch_major(tile.input, steps, layout.layers.front().inputs);
  for (const Layer& layer : layout.layers) {
    const Saved saved(layer, steps, rows, tile.saved);
    const auto from_input = time_major(tile.scratch, rows, layer.stride);
    const Rows<float> from_state{tile.scratch + kRnnTile * layer.stride, layer.stride};
    Rows<const float> state;  // absent at first, which stands for zeros
    for (int64_t t = 0; t < steps; ++t) {
      if (const Range next{t, std::min(steps, t + span)}; t % span == 0) {
        project(layer, rows * next.size(),
                joined(inputs, next, rows, layer.inputs, from_state.data), layer.inputs,
                tile.packed + layer.kernel, from_input[0]);
      }
      project(layer, rows, state, layer.units, tile.packed + layer.recurrent, from_state);
      const Rows<const float> mask{tile.mask != nullptr ? tile.mask + t : nullptr, steps};
      const Opening step{rows,
                         layer.width,
                         from_input[t % span].read_only(),
                         from_state.read_only(),
                         state,
                         saved.gates.read_only().before(t),
                         mask,
                         saved.gates[t],
                         saved.states[t]};
      layer.cell == RnnCell::gru ? open_gru(step) : open_lstm(step);
      state = saved.states[t].read_only();
    }
    inputs = saved.states.read_only();
  }

  const int64_t units = layout.layers.back().units;
  const int64_t returned = layout.return_sequences ? steps : 1;
  const auto outputs = batch_major(tile.output, returned, units);
  for (int64_t t = 0; t < returned; ++t) {
    copy_rows(inputs[steps - returned + t], rows, units, outputs[t]);
  }
}

void backward_tile(const RnnLayout& layout, const RnnBackward& tile) {
  const int64_t rows = tile.samples;
  const int64_t steps = layout.steps;
  const int64_t span = span_for(rows);
  float* const input_scratch = tile.scratch + kRnnTile * spread(4 * layout.widest);
  float* const state_scratch = input_scratch + kRnnTile * layout.widest;
  float* above_scratch = state_scratch + 2 * rows * layout.widest;
  float* below_scratch = above_scratch + steps * rows * layout.widest;

  const Layer& top = layout.layers.back();
  const int64_t returned = layout.return_sequences ? steps : 1;
  int64_t first_step_with_gradient = steps - returned;
  auto above = time_major(above_scratch, rows, top.width);
  for (int64_t t = 0; t < returned; ++t) {
    const Rows<float> to = above[first_step_with_gradient + t];
    std::fill_n(to.data, rows * top.width, 0.0F);
    copy_rows(batch_major(tile.output_gradient, returned, top.units)[t], rows, top.units, to);
  }

  for (size_t index = layout.layers.size(); index-- > 0;) {
    const Layer& layer = layout.layers[index];
    const Saved saved(layer, steps, rows, tile.saved);
    const auto inputs = index == 0
                            ? batch_major(tile.input, steps, layer.inputs)
                            : Saved(layout.layers[index - 1], steps, rows, tile.saved).states;
    const auto below = time_major(below_scratch, rows, padded(layer.inputs));
    const auto gates = time_major(tile.scratch, rows, spread(4 * layer.width));
    const Rows<float> carried{state_scratch, 2 * layer.width};
    std::fill_n(carried.data, rows * carried.stride, 0.0F);

    for (int64_t t = steps; t-- > 0;) {
      const Rows<float> from_above = t >= first_step_with_gradient ? above[t] : Rows<float>{};
      const Closing step{rows,
                         layer.width,
                         saved.gates[t],
                         saved.states.before(t),
                         saved.gates.before(t),
                         from_above.read_only(),
                         carried,
                         gates[t % span]};
      layer.cell == RnnCell::gru ? close_gru(step) : close_lstm(step);
      if (t > 0) {
        project_back(layer, rows, of_state(layer, gates[t % span].read_only()), layer.units,
                     tile.packed + layer.recurrent_transposed, carried.read_only(), carried);
      }
      if (t % span != 0) continue;
      const Range done{t, std::min(steps, t + span)};
      add_weight_gradients(layer, done, rows,
                           joined(inputs, done, rows, layer.inputs, input_scratch), saved.states,
                           gates.read_only(), tile.packed_gradients);
      if (index > 0 || tile.input_gradient != nullptr) {
        project_back(layer, rows * done.size(), gates[0].read_only(), layer.inputs,
                     tile.packed + layer.kernel_transposed, {}, below[t]);
      }
    }
    above = below;
    std::swap(above_scratch, below_scratch);
    first_step_with_gradient = 0;
  }

  if (tile.input_gradient == nullptr) return;
  const int64_t features = layout.layers.front().inputs;
  const auto result = batch_major(tile.input_gradient, steps, features);
  for (int64_t t = 0; t < steps; ++t) copy_rows(above[t].read_only(), rows, features, result[t]);
}

}  // namespace
}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::engine::kernels {

HWY_EXPORT(forward_tile);
HWY_EXPORT(backward_tile);

void rnn_forward(const RnnLayout& layout, const RnnForward& pass) {
  for (int64_t first = 0; first < pass.samples; first += kRnnTile) {
    RnnForward tile = pass;
    tile.samples = std::min(kRnnTile, pass.samples - first);
    tile.input += first * layout.input_size();
    tile.output += first * layout.output_size();
    if (pass.mask != nullptr) tile.mask += first * layout.steps;
    if (pass.keep) tile.saved += first * layout.saved_size;
    HWY_DYNAMIC_DISPATCH(forward_tile)(layout, tile);
  }
}

void rnn_backward(const RnnLayout& layout, const RnnBackward& pass) {
  // The last tile first: it is the one that the forward pass left in cache.
  for (int64_t index = (pass.samples + kRnnTile - 1) / kRnnTile; index-- > 0;) {
    const int64_t first = index * kRnnTile;
    RnnBackward tile = pass;
    tile.samples = std::min(kRnnTile, pass.samples - first);
    tile.input += first * layout.input_size();
    tile.saved += first * layout.saved_size;
    tile.output_gradient += first * layout.output_size();
    if (pass.input_gradient != nullptr) tile.input_gradient += first * layout.input_size();
    HWY_DYNAMIC_DISPATCH(backward_tile)(layout, tile);
  }
}

}  // namespace abreast::engine::kernels
#endif
