#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include "runtime/sharding/partition.h"

// A sharded tensor is an ordinary TensorImpl with the whole batch's sizes and strides. What makes
// it sharded is its storage, of which each rank holds a part, and a dispatch key below autograd. So
// a view is LibTorch's own, costs nothing, and aliases its base just as it would on one device.
namespace abreast::engine::sharding {

// PyTorch keeps this key for generators from outside, and gives it to no tensor.
constexpr c10::DispatchKey kKey = c10::DispatchKey::CustomRNGKeyId;

class ShardedStorage final : public c10::StorageImpl {
 public:
  enum class State {
    // The memory is a series of blocks, each of which has `row_bytes` for every row of the batch.
    // A rank holds its own rows of each block.
    sharded,
    // Every rank holds all of it. Its rows may still be read apart, which divides the work again.
    gathered,
    // Every rank holds all of it, and the true values are the sums over the ranks.
    partial,
    reduced,
  };

  // `memory` is dense, and fills its own storage.
  ShardedStorage(State state, at::Tensor memory, PartitionPtr partition, int64_t row_bytes,
                 int64_t bytes);

  // It is null for a plain tensor.
  static ShardedStorage* of(const at::Tensor& tensor);

  State state() const { return state_; }
  bool has_rows() const { return state_ == State::sharded || state_ == State::gathered; }
  bool is_whole() const { return state_ == State::gathered || state_ == State::reduced; }
  const at::Tensor& memory() const { return memory_; }
  const PartitionPtr& partition() const { return partition_; }
  int64_t row_bytes() const { return row_bytes_; }
  // Every rank numbers alike the storages that are not born whole, since all must make them.
  int64_t number() const { return number_; }

  // Gathers or reduces it, for good and for all its views. It is a collective, unless the storage
  // is whole already. `operation` is what needs it.
  void make_whole(std::string_view operation);
  // Call this after an operator may have resized the whole memory.
  void follow_memory();

  void release_resources() override;

 private:
  void gather(Communicator& group);
  void reduce(Communicator& group) const;
  void gather_for_pointers();

  State state_;
  at::Tensor memory_;
  PartitionPtr partition_;
  int64_t row_bytes_;
  int64_t number_ = 0;
};

}  // namespace abreast::engine::sharding
