#pragma once

#include "train/loops/program_worker.h"
#include "train/model/model_spec.h"

namespace abreast::engine {

// A model's own step, such as a Keras model's train_step. It sees each batch whole, as sharded
// tensors, and its backward passes leave the gradients that one device would have.
struct StepCode {
  std::vector<Metric> scores;
  // The model's own, by parameter, once they lie in the store.
  std::function<Tensors()> tensors;
  // It is given the inputs, the labels and the samples' weights, and whether an epoch or a
  // validation begins here. It returns the value so far of each score that it has.
  std::function<std::vector<std::optional<double>>(const Tensors& batch, bool training,
                                                   bool is_first)>
      run;
};

// Has the model take its own steps. Throws if the job has options for the engine's.
void give_own_step(ModelSpec& spec, StepCode code, ProgramWorker& program);

}  // namespace abreast::engine
