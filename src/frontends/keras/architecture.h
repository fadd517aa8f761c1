#pragma once

#include <string>
#include <vector>

#include "frontends/keras/custom_code.h"
#include "train/model/architecture.h"

namespace abreast::engine::keras {

// An architecture that also knows where its weights lie in a Keras file.
struct StoredArchitecture : Architecture {
  std::vector<DeclaredWeight> weights;  // in Keras' order
  std::vector<LowRankUpdate> low_rank_updates;

  // Applies those options that are about single nodes and parameters.
  void apply_options(const ModelConfig& config);
};

struct Reading {
  std::string name;  // of the file
  std::vector<InputData> data;
  bool is_from_keras_2 = false;
  bool is_for_keras_2 = false;  // it will be saved for that
  const CustomCode* custom = nullptr;
  bool only_infers = false;  // the layers act as in inference, even in a training step
};

// Where a weight lies in Keras 3's file.
inline std::string path_in_file(const DeclaredWeight& weight) {
  return weight.layer_group.empty() ? weight.path : weight.layer_group + '/' + weight.path;
}

// Reads a Sequential or Functional model.
StoredArchitecture read_architecture(const Json& model, const Reading& reading);

}  // namespace abreast::engine::keras
