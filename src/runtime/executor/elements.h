#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/graph/graph.h"

namespace abreast::engine {

inline at::ScalarType type_of(const Graph& graph, ValueId value) {
  return static_cast<at::ScalarType>(graph.element(value).code);
}

inline at::ScalarType type_of(const Parameter& parameter) {
  return static_cast<at::ScalarType>(parameter.element.code);
}

inline Element element_of(at::ScalarType type) {
  return {static_cast<int>(type), static_cast<int>(c10::elementSize(type)),
          c10::isFloatingType(type)};
}

inline void set_type(Graph& graph, ValueId value, at::ScalarType type) {
  graph.elements[value] = element_of(type);
}

// The tensor type that holds all values of the NumPy type of this name, or the nearest to that.
inline at::ScalarType type_named(const std::string& name) {
  static const std::map<std::string, at::ScalarType> kTypes{
      {"bool", at::kBool}, {"uint8", at::kByte},   {"int8", at::kChar},    {"int16", at::kShort},
      {"int32", at::kInt}, {"float16", at::kHalf}, {"float32", at::kFloat}};
  if (kTypes.contains(name)) return kTypes.at(name);
  return name.starts_with("float") ? at::kDouble : at::kLong;
}

// An input for samples like these.
inline ValueId add_input_like(Graph& graph, const at::Tensor& samples) {
  const ValueId input = graph.add_input(samples.sizes().slice(1).vec());
  set_type(graph, input, samples.scalar_type());
  return input;
}

// Fresh batches of this size, made of some samples over and over.
inline std::vector<at::Tensor> repeated(const std::vector<at::Tensor>& examples, int64_t size,
                                        c10::Device device) {
  std::vector<at::Tensor> batches;
  for (const at::Tensor& example : examples) {
    const int64_t count = std::min(size, example.size(0));
    Shape times(example.dim(), 1);
    times[0] = divide_up(size, count);
    batches.push_back(example.narrow(0, 0, count).repeat(times).narrow(0, 0, size).to(device));
  }
  return batches;
}

}  // namespace abreast::engine
