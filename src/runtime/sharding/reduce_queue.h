#pragma once

#include "runtime/sharding/pooled_storage.h"

namespace abreast::engine::sharding {

// Reduce-scatters gradients in buckets, while the backward pass goes on. One bucket fills while
// the one before it travels. Terms are added in rank order, so the sums repeat bit for bit.
class ReduceQueue {
 public:
  struct Reduction {
    PooledStorage::Ptr sum;
    Range elements;
    at::Tensor terms;  // this rank's, of all those elements
    at::Tensor owner;  // of that memory, which autograd would otherwise add to in place
  };

  // `replicas` hold the same elements as this rank, and are null if there are none.
  ReduceQueue(Communicator* group, Communicator* replicas, int64_t window_bytes)
      : group_(group), replicas_(replicas), window_bytes_(window_bytes) {}

  void add(Reduction reduction);
  void finish();

 private:
  struct Started {
    Reduction reduction;
    at::Tensor shard;               // the elements of the sum that this rank holds
    std::vector<at::Tensor> terms;  // of those, by rank
  };

  void start();
  void land();
  // On a GPU this is one launch for each rank, so no two may be of the same sum.
  void add_up(const std::vector<Started>& bucket) const;
  void add_up_widely(const Started& started) const;

  Communicator* group_;
  Communicator* replicas_;
  int64_t window_bytes_;
  std::vector<Started> waiting_;
  int64_t waiting_bytes_ = 0;
  std::vector<Started> travelling_;
  Work work_;
};

}  // namespace abreast::engine::sharding
