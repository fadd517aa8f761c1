#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <vector>

#include "keras/custom_code.h"
#include "model/assembly.h"

namespace abreast::keras {

// The samples that an input will be given. They settle any size that it leaves open.
struct InputData {
  std::string key;  // the input's name, if the user gave it
  std::string name;
  Shape shape;           // of one sample
  bool is_flat = false;  // only its number of values matters
  c10::ScalarType type = c10::kFloat;
};

struct Input {
  std::string name;
  std::string whole_type;  // such as "int32", if it takes only whole numbers
};

struct Output {
  std::string name;
  std::string layer;  // which differs if the outputs are a dictionary
  Flow flow;
};

struct Architecture {
  Graph graph;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<ValueId> penalties;
  // Both in Keras' order, which need not be the graph's.
  std::vector<std::string> layers;
  std::vector<DeclaredWeight> weights;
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
Architecture read_architecture(const Json& model, const Reading& reading);

// Throws unless an input of the shape `expected` can take the data. A missing or extra last axis of
// size 1 does not matter. Returns the shape with its open sizes settled.
Shape fit_input(const Shape& expected, const InputData& data);

}  // namespace abreast::keras
