#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/precision.h"

namespace abreast::keras {

enum class SaveFormat { keras, h5, safetensors };  // the last is for models that are not Keras'

// The class that Keras wraps around an optimizer for float16.
inline constexpr const char* kScaler = "LossScaleOptimizer";

// What the user wants in place of what the model was built and compiled with.
struct Overrides {
  std::optional<std::string> optimizer;
  std::optional<double> learning_rate;
  std::optional<std::string> schedule;  // "CosineDecay(decay_steps=1000)"
  int64_t run_steps = 0;                // that it spans, unless it says; 0 if they are not known
  std::optional<std::pair<std::string, double>> clipping;
  double larc = 0;
  bool shows_gradient_norm = false;
  // Each is for every output, for each in turn, or for one as "name=value".
  std::vector<std::string> losses;
  std::vector<std::string> loss_weights;
  std::optional<std::vector<std::string>> metrics;
  std::vector<std::string> frozen;
  std::vector<std::string> undecayed;  // weights, by their paths in Keras' file
  std::optional<Precision> precision;
  bool has_half_gradients = false;
};

}  // namespace abreast::keras
