#pragma once

#include <map>

#include "core/job/config.h"
#include "core/job/model_file.h"
#include "frontends/keras/custom_code.h"
#include "train/data/source.h"

namespace abreast::engine {

// What the engine makes of a Keras model, for comparison with Keras itself.
struct KerasTrial {
  double loss = 0;
  // Of each weight that learns, by its path in Keras' file.
  std::map<std::string, at::Tensor> gradients;
  std::map<std::string, at::Tensor> updated;
};

// Takes one step on the host, in this process and in float32. The layers act as in inference, so
// that nothing is drawn at random.
KerasTrial run_keras_trial(const ModelFile& model, ModelConfig config,
                           const keras::CustomCode* custom, const Batch& batch);

}  // namespace abreast::engine
