#pragma once

#include <ATen/ops/empty.h>

#include <string>
#include <vector>

#include "core/graph/settings.h"
#include "runtime/executor/parameter_store.h"
#include "train/layers/initializers.h"
#include "train/layers/layer_registry.h"

namespace abreast::engine::testing {

// `options` is the inside of a JSON object.
inline ValueId layer(Graph& graph, const std::string& name, const std::string& class_name,
                     const std::string& options, const std::vector<ValueId>& inputs) {
  const std::string json =
      fmt::format(R"({{"class_name": "{}", "config": {{{}}}}})", class_name, options);
  MaskedValues flows;
  for (const ValueId input : inputs) flows.push_back({input});
  return add_layer(graph, name, Settings::parse(json, "layer"), flows);
}

// The same on every thread, unlike LibTorch's generator.
inline at::Tensor noise(const std::string& name, const Shape& shape, double deviation = 1) {
  at::Tensor values = at::empty(shape, at::kFloat);
  initialize({.name = name,
              .shape = shape,
              .initializer = {Initializer::Distribution::normal, 0, deviation}},
             0, values);
  return values;
}

}  // namespace abreast::engine::testing
