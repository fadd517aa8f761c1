#pragma once

#include "runtime/sharding/batch_scope.h"
#include "train/loops/gradient_reducer.h"
#include "train/loops/user_loop.h"

namespace abreast::engine {

// The steps of a loop in which the program runs the model and the backward pass itself. It sees
// each batch whole, as sharded tensors.
class ManualStep {
 public:
  // `tensors` are the model's own, by parameter. They are kept in the loop's store from now on.
  ManualStep(UserLoop& loop, Tensors tensors);

  // Each worker's number of rows, in a batch of this size. It may ask ahead, if all do so alike.
  std::vector<int64_t> shares_of(int64_t size) const;

  // `fingerprint` is the batch's, and must be the same in every worker. Returns the step's seed.
  // Without `may_save`, the program calls UserLoop::save_if_due() where that suits it.
  uint64_t begin(const sharding::PartitionPtr& batch, double fingerprint, bool may_save);
  // Says whether another backward pass will come before the gradients are needed.
  void set_accumulating(bool is_accumulating) { reducer_.hold_back(is_accumulating); }
  // Counts a loss in the history. The program or its scaler may skip the step of one that is not
  // finite, and end() sees whether it has.
  void add_loss(const UserScore& loss);
  // The first makes no collective, and so may come as an exception passes.
  void pause();
  void end(bool marks = false);
  at::Tensor make_gradient(ParameterId id) { return reducer_.make_gradient(id); }
  // After this the model is an ordinary one.
  void release() { reducer_.release(); }

 private:
  UserLoop& loop_;
  ModelPart& model_;
  Tensors tensors_;
  GradientReducer reducer_;
  sharding::PartitionPtr batch_;
  std::optional<sharding::BatchScope> scope_;
};

}  // namespace abreast::engine
