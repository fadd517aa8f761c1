#pragma once

#include <c10/core/ScalarType.h>

#include <string>
#include <vector>

#include "core/job/config.h"
#include "train/layers/assembly.h"

namespace abreast::engine {

struct ModelInput {
  std::string name;
  std::string whole_type;  // such as "int32", if it takes only whole numbers
};

struct ModelOutput {
  std::string name;
  std::string layer;  // which differs from the name if the outputs are a dictionary
  MaskedValue masked;
  bool gives_logits = false;
};

// A model's graph, and the names by which options and data refer to its parts.
struct Architecture {
  Graph graph;
  std::vector<ModelInput> inputs;
  std::vector<ModelOutput> outputs;
  std::vector<ValueId> penalties;   // to add to each sample's loss
  std::vector<std::string> layers;  // in the user's order, which need not be the graph's

  void apply_precision(const ModelConfig& config);
};

// The samples that an input will be given. They settle any size that it leaves open.
struct InputData {
  std::string key;  // the input's name, if the user gave it
  std::string name;
  Shape shape;           // of one sample
  bool is_flat = false;  // only its number of values matters
  c10::ScalarType type = c10::kFloat;
};

// Throws unless an input of the shape `expected` can take the data. A missing or extra last axis of
// size 1 does not matter. Returns the shape with its open sizes settled.
Shape fit_input(const Shape& expected, const InputData& data);

}  // namespace abreast::engine
