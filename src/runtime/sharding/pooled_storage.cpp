#include "runtime/sharding/pooled_storage.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <atomic>

#include "runtime/sharding/absent_memory.h"
#include "runtime/sharding/host_copy.h"
#include "runtime/sharding/pool.h"

namespace abreast::engine::sharding {

Range ShardLayout::own() const {
  return ranges[pool->rank()];
}

at::Tensor ShardLayout::home_for_copy(const at::Tensor& shard) const {
  for (const at::Tensor& spare : spare_shards) {
    if (spare.use_count() == 1 && spare.dtype() == shard.dtype()) return spare.copy_(shard);
  }
  return keeps_copies_on_host ? shard.cpu() : shard;
}

PooledStorage::PooledStorage(std::shared_ptr<const ShardLayout> layout, at::ScalarType type)
    : StorageImpl({}, layout->size * static_cast<int64_t>(c10::elementSize(type)),
                  absent_pointer(layout->pool->options().device), nullptr, /*resizable=*/false),
      layout_(std::move(layout)),
      type_(type) {
  static std::atomic<int64_t> count = 0;
  number_ = ++count;
  hide_memory();
}

PooledStorage::PooledStorage(std::shared_ptr<const ShardLayout> layout, at::Tensor shard,
                             bool is_parameter)
    : PooledStorage(std::move(layout), shard.scalar_type()) {
  shard_ = std::move(shard);
  is_parameter_ = is_parameter;
}

PooledStorage::PooledStorage(Ptr parameter, at::ScalarType type)
    : PooledStorage(parameter->layout(), type) {
  cast_of_ = std::move(parameter);
}

PooledStorage* PooledStorage::of(const at::Tensor& tensor) {
  if (!tensor.key_set().has(kKey) || !tensor.has_storage()) return nullptr;
  c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  return typeid(*storage) == typeid(PooledStorage) ? static_cast<PooledStorage*>(storage) : nullptr;
}

void PooledStorage::release_resources() {
  StorageImpl::release_resources();
  shard_.reset();
  lent_.reset();
  cast_of_.reset();
}

void PooledStorage::hide_memory() {
  set_data_ptr_noswap(absent_pointer(device()));
  sharding::set_materializer(
      *this, [](c10::StorageImpl* self) { static_cast<PooledStorage*>(self)->lend(); });
}

const at::Tensor& PooledStorage::read() {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (is_reducing_) pool().finish_reductions();
  if (cast_of_) shard_ = std::exchange(cast_of_, {})->read().to(device(), type_);
  if (is_lent()) shard_.copy_(elements_of(lent_, 0, layout_->own()));
  return shard_;
}

const at::Tensor& PooledStorage::write() {
  if (is_parameter_) pool().before_update();
  end_loan();
  return read();
}

const at::Tensor& PooledStorage::lend() {
  if (is_lent()) return lent_;
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks | c10::functorch_transforms_ks);
  read();
  lent_ = device().is_cpu() ? map_host_copy(*this)
                            : pool().gather_now(*this, {0, layout_->size}, "data_ptr");
  sharding::set_materializer(*this, nullptr);
  set_data_ptr_noswap({lent_.data_ptr(), device()});
  pool().note_loan(shared());
  return lent_;
}

void PooledStorage::end_loan() {
  if (!is_lent()) return;
  read();
  lent_.reset();
  hide_memory();
}

}  // namespace abreast::engine::sharding
