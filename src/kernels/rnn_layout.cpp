#include "kernels/rnn_layout.h"

#include <algorithm>

namespace abreast::engine::kernels {
namespace {

// Calls visit(run in Keras' layout, offset in the packed layout) for every run of `units` floats.
template <typename T, typename Visit>
void for_each_run(const RnnLayout::Layer& layer, const RnnArrays<T>& arrays, Visit visit) {
  const int64_t gates = layer.gates();
  const int64_t input_turn = 4 - gates;  // in blocks
  const auto matrix = [&](T* source, int64_t rows, int64_t offset, int64_t turn) {
    if (source == nullptr) return;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t gate = 0; gate < gates; ++gate) {
        visit(source + (row * gates + gate) * layer.units,
              offset + row * layer.stride + (gate + turn) % gates * layer.width);
      }
    }
  };
  matrix(arrays.kernel, layer.inputs, layer.kernel, input_turn);
  matrix(arrays.recurrent, layer.units, layer.recurrent, 0);
  if (arrays.bias == nullptr) return;
  matrix(arrays.bias, 1, layer.kernel + layer.inputs * layer.stride, input_turn);
  if (layer.cell != RnnCell::gru) return;
  matrix(arrays.bias + 3 * layer.units, 1, layer.recurrent + layer.units * layer.stride, 0);
}

}  // namespace

RnnLayout::RnnLayout(RnnCell cell, int64_t steps, int64_t inputs, std::span<const int64_t> units,
                     bool return_sequences)
    : steps(steps), return_sequences(return_sequences), widest(padded(inputs)) {
  for (const int64_t count : units) {
    Layer layer{.cell = cell, .inputs = inputs, .units = count, .width = padded(count)};
    layer.stride = spread(layer.columns());
    layer.kernel = gradient_size;
    layer.recurrent = layer.kernel + (inputs + 1) * layer.stride;
    gradient_size = layer.recurrent + (count + 1) * layer.stride;
    layer.saved = saved_size;
    saved_size += steps * (layer.width + layer.saved_columns());
    widest = std::max(widest, layer.width);
    layers.push_back(layer);
    inputs = count;
  }
  packed_size = gradient_size;
  for (Layer& layer : layers) {
    layer.kernel_transposed = packed_size;
    layer.recurrent_transposed = packed_size + layer.columns() * spread(layer.inputs);
    packed_size = layer.recurrent_transposed + layer.columns() * spread(layer.units);
  }
  // The forward pass holds two projections; the backward pass holds the gates' gradients, a
  // copy of the inputs, the states' gradients, and those of two whole sequences.
  scratch_size = kRnnTile * std::max(2 * spread(4 * widest),
                                     spread(4 * widest) + 3 * widest + 2 * steps * widest);
}

void RnnLayout::pack(std::span<const RnnArrays<const float>> weights, bool for_backward,
                     float* packed) const {
  for (size_t i = 0; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    for_each_run(layer, weights[i], [&](const float* run, int64_t offset) {
      std::copy_n(run, layer.units, packed + offset);
    });
    if (!for_backward) continue;
    transpose({packed + layer.kernel, layer.stride}, layer.inputs, layer.columns(),
              {packed + layer.kernel_transposed, spread(layer.inputs)});
    transpose({packed + layer.recurrent, layer.stride}, layer.units, layer.columns(),
              {packed + layer.recurrent_transposed, spread(layer.units)});
  }
}

void RnnLayout::unpack_add(const float* packed, std::span<const RnnArrays<float>> gradients) const {
  for (size_t i = 0; i < layers.size(); ++i) {
    const int64_t units = layers[i].units;
    for_each_run(layers[i], gradients[i], [&](float* run, int64_t offset) {
      for (int64_t unit = 0; unit < units; ++unit) run[unit] += packed[offset + unit];
    });
  }
}

}  // namespace abreast::engine::kernels
