#pragma once

#include "runtime/sharding/storage.h"

// A pooled tensor is a parameter that no device holds whole, or a tensor like it: its gradient, or
// its optimizer's state. Like a sharded batch, it is an ordinary TensorImpl with the whole's sizes
// and strides. Unlike one, it is cut by elements, and a gather leaves it as it was.
namespace abreast::engine::sharding {

class Pool;

// Which elements of a storage each rank of a pool holds.
struct ShardLayout {
  std::shared_ptr<Pool> pool;
  int64_t size = 0;
  std::vector<Range> ranges;
  // An optimizer makes its state as clones, or as tensors like this one. They wait in host memory,
  // or else in memory that was set aside for them, for as long as there is any.
  bool keeps_copies_on_host = false;
  std::vector<at::Tensor> spare_shards;

  Range own() const;
  at::Tensor home_for_copy(const at::Tensor& shard) const;
  bool lies_as(const ShardLayout& other) const {
    return pool == other.pool && size == other.size && ranges == other.ranges;
  }
};

class PooledStorage final : public c10::StorageImpl {
 public:
  using Ptr = c10::intrusive_ptr<PooledStorage>;

  // `shard` has this rank's elements. It is flat, and is on the pool's device or on the host.
  PooledStorage(std::shared_ptr<const ShardLayout> layout, at::Tensor shard, bool is_parameter);
  // A parameter in another type, as autocast makes. It takes no memory until either of them is
  // written to, and is gathered from the parameter.
  PooledStorage(Ptr parameter, at::ScalarType type);

  // It is null for any other tensor.
  static PooledStorage* of(const at::Tensor& tensor);
  Ptr shared() { return Ptr::reclaim_copy(this); }

  const std::shared_ptr<const ShardLayout>& layout() const { return layout_; }
  Pool& pool() const { return *layout_->pool; }
  at::ScalarType type() const { return type_; }
  bool is_parameter() const { return is_parameter_; }
  bool is_on_host() const { return shard_.defined() && shard_.device() != device(); }
  // All ranks number alike the storages that they make.
  int64_t number() const { return number_; }
  // The storage from which a gather of this one reads.
  PooledStorage& source() { return cast_of_ ? *cast_of_ : *this; }

  // This rank's elements. All ranks must call these together, since they may end a reduction.
  const at::Tensor& read();
  const at::Tensor& write();
  // For the pool, which adds to them later.
  void set_reducing(bool is_reducing) { is_reducing_ = is_reducing; }
  // Moves the elements to memory of their own, and leaves the old to whoever else has it.
  void copy_shard() { shard_ = read().clone(); }

  // All the elements, for code that needs a pointer. What it writes there is taken back. On a CPU
  // the pointer holds until the next write by an operator, and on a GPU until the next operator.
  const at::Tensor& lend();
  bool is_lent() const { return lent_.defined(); }
  void end_loan();

  void release_resources() override;

 private:
  PooledStorage(std::shared_ptr<const ShardLayout> layout, at::ScalarType type);
  void hide_memory();

  std::shared_ptr<const ShardLayout> layout_;
  at::ScalarType type_;
  int64_t number_;
  at::Tensor shard_;
  Ptr cast_of_;
  at::Tensor lent_;
  bool is_parameter_ = false;
  bool is_reducing_ = false;
};

// The type in which elements of this type are added up.
inline at::ScalarType wide_type(at::ScalarType type) {
  return c10::promoteTypes(type, at::kFloat);
}

// The part of a flat tensor that has the elements `wanted`, if it begins with the element `first`.
inline at::Tensor elements_of(const at::Tensor& flat, int64_t first, Range wanted) {
  return flat.narrow(0, wanted.empty() ? 0 : wanted.begin - first, wanted.size());
}

}  // namespace abreast::engine::sharding
