#pragma once

#include "detect/darknet.h"

namespace recipes::detect {

// Holds pretrained weights, renamed to match this recipe's layers.
struct Pretrained {
  // Reads a Darknet file, a Keras file such as those of keras-yolo3 and ImageAI, or an earlier run.
  Pretrained(const Path& path, const std::string& preset);

  // Returns whether the detection heads can be reused. That needs the same classes, or the same
  // number of classes if the file does not name them.
  bool has_heads_for(const ModelConfig& config) const;

  std::string name;
  Arrays arrays;
  std::optional<ModelConfig> saved_config;
};

// Returns the pretrained weights, if there are any. Heads that cannot be reused are initialised to
// predict a low objectness.
Arrays initial_weights(const ModelConfig& config, const std::optional<Pretrained>& pretrained);

}  // namespace recipes::detect
