#pragma once

#include "core/job/job.h"
#include "train/checkpoint/state_writer.h"
#include "train/optim/optimizer.h"

namespace abreast::engine {

// The state of a program's own optimizer, on its way into a checkpoint. It is stored by parameter,
// so that any plan can read it.
class UserOptimizerState {
 public:
  // All that belongs to no parameter.
  static constexpr const char* kRest = "own/rest";

  // Every worker of the plan makes these first two calls. With no optimizer they do nothing.
  UserOptimizerState(const ModelPart& model, const UserOptimizer* optimizer,
                     Writers writers = Writers::all);
  void write(StateWriter& writer) const;

  std::vector<TensorFile::Tensor> tensors() const;

  static void load(const SharedFile& file, const ModelPart& model, const UserOptimizer& optimizer);

 private:
  int holder(ParameterId id) const;

  const ModelPart& model_;
  const UserOptimizer* optimizer_;
  Writers writers_;
  std::vector<std::pair<TensorFile::Tensor, ParameterId>> serialized_;
  std::vector<std::pair<TensorFile::Tensor, at::Tensor>> pooled_;
};

}  // namespace abreast::engine
