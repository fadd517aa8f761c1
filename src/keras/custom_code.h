#pragma once

#include <functional>
#include <string>

#include "model/assembly.h"
#include "model/losses.h"

namespace abreast::keras {

// The Python that a Keras model refers to. Each `record` is Keras' JSON of one object.
struct CustomCode {
  struct Layer {
    Flows outputs;
    std::vector<std::pair<ParameterId, std::string>>
        weights;  // new ones, and their paths in its group
    std::vector<ValueId> penalties;
  };

  std::function<bool(const std::string& record)> takes;
  // `call` is the record of its arguments, whose tensors are the use's inputs; or empty for just
  // those.
  std::function<Layer(Graph&, const std::string& record, const std::string& call, const LayerUse&)>
      add_layer;
  std::function<Criterion(const std::string& record)> criterion;
};

}  // namespace abreast::keras
