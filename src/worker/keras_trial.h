#pragma once

#include <map>

#include "data/source.h"
#include "keras/archive_file.h"
#include "keras/custom_code.h"
#include "keras/overrides.h"

namespace abreast {

// What the engine makes of a Keras model, for comparison with Keras itself.
struct KerasTrial {
  double loss = 0;
  // Of each weight that learns, by its path in Keras' file.
  std::map<std::string, at::Tensor> gradients;
  std::map<std::string, at::Tensor> updated;
};

// Takes one step on the host, in this process and in float32. The layers act as in inference, so
// that nothing is drawn at random.
KerasTrial run_keras_trial(const keras::ModelSource& model, keras::Overrides overrides,
                           const keras::CustomCode* custom, const Portion& batch);

}  // namespace abreast
