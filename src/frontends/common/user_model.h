#pragma once

// What the PyTorch and C++ front ends share. Their models are code, with no file to describe them,
// so the program and the job's options say how to train them, and the result is a safetensors file.

#include <functional>
#include <map>
#include <memory>

#include "core/checkpoint/safetensors.h"
#include "train/loops/run_job.h"

namespace abreast::engine {

struct UserModel {
  std::string name;
  Architecture architecture;
  std::vector<PlaceRule> placement;
  ModelHooks hooks;
  TensorFile::Notes metadata;  // to save with its weights
  // Fills a tensor with a parameter's first values. False leaves it to the parameter's initializer.
  std::function<bool(ParameterId, const at::Tensor&)> initialize;
  // These tensors are saved too, in place of any of the same names. This and the next may be empty.
  std::function<std::map<std::string, at::Tensor>()> other_tensors;
  std::function<void()> run_gradient_hooks;
};

// The program's own loss, metrics and optimizer. The options stand in for any that are empty.
struct UserTraining {
  std::vector<UserMetric> metrics;  // the first is the loss
  std::shared_ptr<const UserOptimizer> optimizer;
};

// `total_steps` is the length of the run, or 0 if that is not known.
ModelSpec make_model_spec(const Job& job, UserModel model, const UserTraining& training,
                          int64_t total_steps = 0);

// A front end that has `build` make the model, from the first samples of the job's data.
FrontEnd user_front_end(std::function<UserModel(const Tensors& inputs)> build,
                        UserTraining training);

}  // namespace abreast::engine
