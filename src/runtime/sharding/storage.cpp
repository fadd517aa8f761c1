#include "runtime/sharding/storage.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include <atomic>

#include "base/random.h"
#include "runtime/sharding/absent_memory.h"
#include "runtime/sharding/work_meter.h"

namespace abreast::engine::sharding {
namespace {

at::Tensor flat_view(const at::Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1});
}

}  // namespace

ShardedStorage::ShardedStorage(State state, at::Tensor memory, PartitionPtr partition,
                               int64_t row_bytes, int64_t bytes)
    : StorageImpl({}, bytes, absent_pointer(memory.device()), nullptr, /*resizable=*/false),
      state_(state),
      memory_(std::move(memory)),
      partition_(std::move(partition)),
      row_bytes_(row_bytes) {
  static std::atomic<int64_t> count = 0;
  if (!is_whole()) number_ = ++count;
  is_whole() ? follow_memory() : gather_for_pointers();
}

void ShardedStorage::gather_for_pointers() {
  sharding::set_materializer(*this, [](c10::StorageImpl* self) {
    static_cast<ShardedStorage*>(self)->make_whole("data_ptr");
  });
}

ShardedStorage* ShardedStorage::of(const at::Tensor& tensor) {
  if (!tensor.key_set().has(kKey) || !tensor.has_storage()) return nullptr;
  c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  return typeid(*storage) == typeid(ShardedStorage) ? static_cast<ShardedStorage*>(storage)
                                                    : nullptr;
}

void ShardedStorage::release_resources() {
  StorageImpl::release_resources();
  memory_.reset();
}

void ShardedStorage::follow_memory() {
  sharding::set_materializer(*this, nullptr);
  set_data_ptr_noswap({memory_.storage().mutable_data(), memory_.device()});
  set_nbytes(memory_.storage().nbytes());
  set_allocator(memory_.storage().allocator());
}

void ShardedStorage::make_whole(std::string_view operation) {
  if (is_whole()) return;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks | c10::functorch_transforms_ks);
  const RandomKey signature = RandomKey(nbytes()).with(row_bytes_).with(operation);
  MeshCommunicator group = partition_->mesh().communicator(operation, signature.bits(0));
  if (state_ == State::sharded) count_gather(operation, static_cast<int64_t>(nbytes()));
  state_ == State::sharded ? gather(group) : reduce(group);
  state_ = state_ == State::sharded ? State::gathered : State::reduced;
  follow_memory();
}

// A collective takes the same size from each rank, so the shares travel padded to the largest.
void ShardedStorage::gather(Communicator& group) {
  const Partition& partition = *partition_;
  const int64_t blocks = static_cast<int64_t>(nbytes()) / (partition.size() * row_bytes_);
  const auto bytes = memory_.options().dtype(at::kByte);
  const int64_t own = partition.own().size();
  const at::Tensor mine = at::empty({blocks, partition.largest_share(), row_bytes_}, bytes);
  mine.narrow(1, own, mine.size(1) - own).zero_();
  if (own > 0)
    mine.narrow(1, 0, own).copy_(flat_view(memory_).view(at::kByte).view({blocks, own, -1}));
  const at::Tensor all = at::empty({group.size(), blocks, mine.size(1), row_bytes_}, bytes);
  group.all_gather(mine, all).wait();

  const at::Tensor whole = at::empty({blocks, partition.size(), row_bytes_}, bytes);
  for (int rank = 0; rank < group.size(); ++rank) {
    const Range rows = partition.rows()[rank];
    if (!rows.empty())
      whole.narrow(1, rows.begin, rows.size()).copy_(all[rank].narrow(1, 0, rows.size()));
  }
  memory_ = whole;
}

void ShardedStorage::reduce(Communicator& group) const {
  const at::Tensor values = flat_view(memory_);
  if (values.is_floating_point()) {
    const at::Tensor wide = values.element_size() < 4 ? values.to(at::kFloat) : values;
    group.all_reduce(wide).wait();
    if (!wide.is_same(values)) values.copy_(wide);
    return;
  }
  const at::Tensor all = values.new_empty({group.size(), values.numel()});
  group.all_gather(values.view(at::kByte), all.view(at::kByte)).wait();
  values.copy_(all.sum(0));
}

}  // namespace abreast::engine::sharding
