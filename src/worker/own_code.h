#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "checkpoint/safetensors.h"
#include "data/source.h"
#include "keras/architecture.h"
#include "model/optimizer.h"
#include "plan/placement.h"
#include "worker/job.h"

namespace abreast {

// A model that a program has built, and not read from a Keras file.
struct OwnModel {
  std::string name;
  keras::Architecture architecture;
  std::vector<bool> gives_logits;  // by output
  std::vector<PlaceRule> placement;
  TensorFile::Notes notes;  // to save with its weights

  // The same model as a node for each layer, with the same parameters and outputs. It throws if
  // there is no such graph, and is empty if there is nothing finer to be had.
  std::function<Graph()> trace;

  // Fills a tensor with a parameter's first values. False leaves it to the parameter's initializer.
  std::function<bool(ParameterId, const at::Tensor&)> initialize;
  // Hears where the parameters that this worker holds are kept from now on.
  std::function<void(const ParameterStore&)> adopt;

  // The last three may be empty. These tensors are saved too, in place of any of the same names.
  std::function<std::map<std::string, at::Tensor>()> other_tensors;
  std::function<void()> run_gradient_hooks;
  // What must be the same in all workers, beside the weights; see check_replicas().
  std::function<std::string()> settings;
};

// What a program's objects hold beside the weights, such as counters and an optimizer's options.
struct ObjectState {
  std::function<std::string()> save;
  std::function<void(const std::string&)> load;
};

// What a program brings to a job. Whatever it leaves empty comes from the job's files and options.
struct OwnCode {
  std::function<OwnModel(const Portion& example)> model;
  std::optional<keras::CustomCode> custom;
  std::optional<Source> data;
  std::optional<Source> validation;
  std::vector<OwnScore> scores;  // the loss first
  std::shared_ptr<const OwnOptimizer> optimizer;
  double learning_rate = 0;    // of that, at first
  bool takes_outputs = false;  // of a prediction, through its data's witnesses
  ObjectState objects;
};

bool gives_logits(const OwnModel& model, ValueId output);

// An own optimizer stands where plain SGD would, which has no state of its own.
keras::Overrides overrides_for(const Job& job, const OwnCode& own);

}  // namespace abreast
