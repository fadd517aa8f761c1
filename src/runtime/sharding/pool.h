#pragma once

#include <set>

#include "runtime/sharding/gather_queue.h"
#include "runtime/sharding/reduce_queue.h"

namespace abreast::engine::sharding {

// The ranks that hold pooled tensors between them, and all their traffic. Every rank runs the same
// operators, and so makes the same calls here in the same order.
class Pool {
 public:
  struct Options {
    c10::Device device = c10::kCPU;
    int64_t piece_bytes = 0;  // see Pooling
    int64_t window_bytes = 0;
    // The ranks that hold one copy. With none, its tensors are made up: they take no memory, and
    // a gather gives a constant. A model can so be tried before there is a plan.
    Communicator* group = nullptr;
    Communicator* replicas = nullptr;  // those that hold what this rank does, if there are others
    Communicator* everyone = nullptr;
    int first_neighbour = 0;  // in `everyone`, of the ranks that can open each other's files
  };

  explicit Pool(const Options& options);

  const Options& options() const { return options_; }
  int rank() const { return options_.group != nullptr ? options_.group->rank() : 0; }

  // These elements, in a new flat tensor. The first may have begun on them ahead.
  at::Tensor gather(PooledStorage& storage, Range elements, std::string_view operation);
  at::Tensor gather_now(PooledStorage& storage, Range elements, std::string_view operation);
  // Adds all ranks' terms to a sum, some time before that is next read.
  void reduce_scatter(ReduceQueue::Reduction reduction);
  void finish_reductions();

  // Call the first before any collective that a script has asked for, the second before any
  // operator, and the third before any parameter's shard is written to.
  void before_collective(std::string_view operation, std::optional<uint64_t> signature) const;
  void before_operator();
  void before_update();

  void note_loan(const PooledStorage::Ptr& storage);
  void note_cast(const PooledStorage::Ptr& cast);

  // The ranks may compare the signature, as a mesh's do.
  std::function<void(std::optional<uint64_t> signature)> check_collective;
  // For made-up tensors, the storage's number for each gradient that was made in pieces.
  std::multiset<int64_t> gradients_in_pieces;
  bool has_ended = false;  // the other ranks have left

 private:
  using Storages = std::vector<c10::weak_intrusive_ptr<PooledStorage>>;

  void end_loans();

  Options options_;
  GatherQueue gathers_;
  ReduceQueue reductions_;
  Storages loans_;
  Storages casts_;
  bool has_new_loans_ = false;
};

}  // namespace abreast::engine::sharding
