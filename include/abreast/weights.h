#pragma once

#include <ATen/core/Tensor.h>
#include <abreast/arguments.h>

#include <map>

namespace abreast {

struct Weights {
  std::map<std::string, at::Tensor> arrays;
  std::map<std::string, std::string> notes;  // see Model::note()
};

// The float32 arrays of a safetensors file, which take memory only once read. Or those of a Keras
// file of any age, each as "LAYER/N", where N counts that layer's arrays in Keras' order.
ABREAST_PUBLIC Weights read_weights(const std::string& path);

}  // namespace abreast
