#pragma once

#include "core/checkpoint/safetensors.h"
#include "runtime/executor/model_part.h"
#include "train/optim/optimizer.h"

namespace abreast::engine {

// The state of a program's own optimizer, on its way into a checkpoint. It is stored by parameter,
// so that any plan can read it.
class UserOptimizerState {
 public:
  using Write = std::function<void(const TensorFile::Tensor&, int64_t first, std::string_view)>;

  // All that belongs to no parameter.
  static constexpr const char* kRest = "own/rest";

  // Every worker of the plan makes these first two calls. With no optimizer they do nothing.
  UserOptimizerState(const ModelPart& model, const UserOptimizer* optimizer);
  // Only the leader writes.
  void gather(const Write& write) const;

  const std::vector<TensorFile::Tensor>& tensors() const { return tensors_; }

  static void load(const TensorFile& file, const ModelPart& model, const UserOptimizer& optimizer);

 private:
  int holder(ParameterId id) const;

  const ModelPart& model_;
  const UserOptimizer* optimizer_;
  std::vector<ParameterId> owners_;  // of each tensor
  std::vector<TensorFile::Tensor> tensors_;
};

}  // namespace abreast::engine
