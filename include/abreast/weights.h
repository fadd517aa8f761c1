#pragma once

#include <ATen/core/Tensor.h>
#include <abreast/arguments.h>

#include <map>

namespace abreast {

struct Weights {
  std::map<std::string, at::Tensor> arrays;
  // These are the notes that Model::note() stored.
  std::map<std::string, std::string> notes;
};

// Reads the float32 arrays of a safetensors file, which are memory-mapped. It also reads Keras 2
// and Keras 3 files. Their arrays are named "LAYER/N", where N is the array's index within its
// layer, in Keras' order.
ABREAST_PUBLIC Weights read_weights(const std::string& path);

}  // namespace abreast
