#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace abreast::keras {

enum class SaveFormat { keras, h5, safetensors };  // the last is for models that are not Keras'

// What the user wants in place of what the model was built and compiled with.
struct Overrides {
  std::optional<std::string> optimizer;
  std::optional<double> learning_rate;
  std::optional<std::string> schedule;  // "CosineDecay(decay_steps=1000)"
  std::optional<std::pair<std::string, double>> clipping;
  // Each is for every output, for each in turn, or for one as "name=value".
  std::vector<std::string> losses;
  std::vector<std::string> loss_weights;
  std::optional<std::vector<std::string>> metrics;
  std::vector<std::string> frozen;
};

}  // namespace abreast::keras
