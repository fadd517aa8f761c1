#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/matrix.h"

namespace abreast::engine::kernels {

// Samples that go through all layers together while their state is in cache.
inline constexpr int64_t kRnnTile = 64;

enum class RnnCell : uint8_t { gru, lstm };

// One layer's arrays in Keras' layout: kernel (inputs, gates × units), recurrent (units, gates ×
// units), and a bias for the first, or in a GRU for each. Null means absent. A GRU's gates are
// update, reset and candidate; an LSTM's are input, forget, candidate and output.
template <typename T>
struct RnnArrays {
  T* kernel = nullptr;
  T* recurrent = nullptr;
  T* bias = nullptr;
};

// Where a stack of recurrent layers keeps things inside the flat buffers that its caller provides.
// All sizes and offsets count floats.
//
// Packed matrices hold gates of `width` columns each, and their bias as one more row. A GRU's input
// matrix is ordered (candidate, update, reset) and its recurrent one (update, reset, candidate). So
// for either cell the gates' gradients fit one row of four blocks, of which the input side reads
// the first `gates` and the recurrent side the last.
struct RnnLayout {
  struct Layer {
    RnnCell cell = RnnCell::gru;
    int64_t inputs = 0;
    int64_t units = 0;
    int64_t width = 0;   // units, padded; the padding holds zeros throughout
    int64_t stride = 0;  // of the packed matrices
    int64_t kernel = 0;
    int64_t recurrent = 0;
    int64_t kernel_transposed = 0;
    int64_t recurrent_transposed = 0;
    int64_t saved = 0;  // where its state starts in a tile's saved state, for each row of the tile

    int64_t gates() const { return cell == RnnCell::gru ? 3 : 4; }
    int64_t columns() const { return gates() * width; }
    // For each step, besides the state.
    int64_t saved_columns() const { return columns() + width; }
  };

  RnnLayout(RnnCell cell, int64_t steps, int64_t inputs, std::span<const int64_t> units,
            bool return_sequences);

  // Writes the weights, and their transposes if `for_backward`, into `packed_size` zeroed floats.
  void pack(std::span<const RnnArrays<const float>> weights, bool for_backward,
            float* packed) const;
  // Adds `gradient_size` packed gradients to the arrays that are present.
  void unpack_add(const float* packed, std::span<const RnnArrays<float>> gradients) const;

  int64_t input_size() const { return steps * layers.front().inputs; }
  int64_t output_size() const { return (return_sequences ? steps : 1) * layers.back().units; }

  int64_t steps;
  bool return_sequences;
  std::vector<Layer> layers;
  int64_t widest = 0;
  int64_t gradient_size = 0;
  int64_t packed_size = 0;
  int64_t saved_size = 0;  // for each sample
  int64_t scratch_size = 0;
};

}  // namespace abreast::engine::kernels
