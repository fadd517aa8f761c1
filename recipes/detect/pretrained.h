#pragma once

#include "detect/darknet.h"

namespace recipes::detect {

// Another model's weights, under our names.
struct Pretrained {
  // Darknet's, Keras' (keras-yolo3's and ImageAI's, say), or our own.
  Pretrained(const Path& path, const std::string& preset);

  // Its heads go only with the same classes, or as many if it does not name them.
  bool has_heads_for(const ModelConfig& config) const;

  std::string name;
  Arrays arrays;
  std::optional<ModelConfig> saved_config;
};

// The donor's, if there is one. Heads that it cannot give begin by seeing next to no objects.
Arrays initial_weights(const ModelConfig& config, const std::optional<Pretrained>& pretrained);

}  // namespace recipes::detect
