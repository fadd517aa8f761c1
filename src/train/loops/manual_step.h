#pragma once

#include "train/loops/user_loop.h"
#include "train/modules/replica_context.h"

namespace abreast::engine {

// The steps of a loop in which the program runs the whole model itself, on its share of each batch.
class ManualStep {
 public:
  // `tensors` are the model's own, by parameter. They are kept in the loop's store from now on.
  ManualStep(UserLoop& loop, Tensors tensors);

  // This worker's positions in a batch of this size. It may ask ahead, if all do so alike.
  Range share_of(int64_t size) const;

  // With no positions, the program must run on a dummy batch. Returns a seed for what it draws.
  uint64_t begin(int64_t size, Range positions, double fingerprint);
  // Leaves the gradients of the whole batch's loss in .grad, added to any that are there, and
  // returns that loss. A GradScaler's `scale`, if it is defined, is for the gradients alone.
  double backward(const SumAndCount& loss, const at::Tensor& scale, bool retains_graph);
  // The first makes no collective, and so may come as an exception passes.
  void pause();
  void end();

 private:
  std::vector<bool> attach_gradients(bool keeps_sums);

  UserLoop& loop_;
  ModelPart& model_;
  Worker& worker_;
  const ParameterStore& store_;
  Tensors tensors_;
  int64_t size_ = 0;
  Range positions_;
  bool has_bad_loss_ = false;  // in this step
  std::optional<ReplicaScope> scope_;
};

}  // namespace abreast::engine
