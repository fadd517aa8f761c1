#pragma once

#include "runtime/executor/operation.h"
#include "runtime/sharding/batch_scope.h"

namespace abreast::engine {

// How one run of a stage, on one micro-batch, shares its batch. A user's code sees the whole batch,
// of which each micro-batch of each replica is one rank. So where the micro-batches run one after
// another, their mesh has no communicator, unless a layerwise step replays its collectives.
struct Sharing {
  sharding::PartitionPtr partition;
  // The stage's replicas, which are on the same micro-batch now. It is null if there is only this.
  Communicator* replicas = nullptr;
  // If any of them has no samples, this is one that has some, and can tell it the tensors' shapes.
  std::optional<int> shape_source;
};

// `mesh` gets this run's rank. Its ranks are the micro-batches of the first replica, and then those
// of the next.
std::shared_ptr<const Sharing> share_micro_batch(const Plan& plan, const Stage& stage,
                                                 int64_t batch_size, int64_t micro_batch,
                                                 Communicator* replicas,
                                                 const std::shared_ptr<sharding::Mesh>& mesh);

// It is null unless the step's batch lies on several ranks.
sharding::PartitionPtr partition_of(const Step& step);

// Surrounds one call of a user's code. It seeds the generators, so that the code draws the same
// numbers on every rank, in a recomputation and after a restart. `key` tells the callers apart.
class UserCodeScope {
 public:
  UserCodeScope(const Step& step, RandomKey key, c10::Device device);

 private:
  sharding::BatchScope batch_;
};

void seed_generators(uint64_t seed, c10::Device device);

// A mesh of two ranks, of which the other is made up and answers as this one does. Code can be
// timed and tried on it, and what it computes means nothing.
class MirrorCommunicator final : public Communicator {
 public:
  MirrorCommunicator() : Communicator(0, 2) {}

  // There is one for the whole process, since a user's code may keep a tensor that refers to it.
  static MirrorCommunicator& instance();

  int64_t collectives() const { return collectives_; }

 private:
  Work start_all_reduce(const at::Tensor& tensor) override;
  Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) override;
  Work start_broadcast(const at::Tensor& tensor, int root) override;
  Work start_exchange(const std::vector<Transfer>& sends,
                      const std::vector<Transfer>& receives) override;

  int64_t collectives_ = 0;
};

// This rank has the first `own` rows of the batch, and a mirror has any others.
std::shared_ptr<const Sharing> share_with_mirror(int64_t own, int64_t batch_size,
                                                 BatchNorm batch_norm);

// Returns the tensors as they are. A replica that has no samples, and so no tensors, gets empty
// ones of the others' shapes and types. All replicas must call it.
std::vector<at::Tensor> with_known_shapes(std::vector<at::Tensor> tensors, Communicator& replicas,
                                          int shape_source, bool has_samples, c10::Device device);

}  // namespace abreast::engine
