#include "runtime/sharding/sharded_tensor.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/full.h>
#include <c10/util/strides.h>

#include <map>

#include "runtime/sharding/dispatch.h"
#include "runtime/sharding/geometry.h"
#include "runtime/sharding/pooled_tensor.h"

namespace abreast::engine::sharding {
namespace {

using State = ShardedStorage::State;

at::Tensor wrap_memory(State state, const at::Tensor& memory, const PartitionPtr& partition,
                       int64_t row_elements, const Geometry& geometry) {
  install_kernels();
  const auto item = static_cast<int64_t>(memory.itemsize());
  auto storage = c10::make_intrusive<ShardedStorage>(state, memory, partition, row_elements * item,
                                                     c10::multiply_integers(geometry.sizes) * item);
  return tensor_on(c10::Storage(std::move(storage)), memory.key_set().add(kKey), memory.dtype(),
                   geometry);
}

bool begins_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.storage_offset() == 0 &&
         !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor dense(const at::Tensor& tensor) {
  return begins_storage(tensor) ? tensor : tensor.clone();
}

// The same view, of memory whose blocks have `to` rows in place of `from`.
Geometry with_rows(Geometry view, const Placement& placement, int64_t from, int64_t to) {
  const int64_t row = view.strides[placement.axis] * placement.unit;
  const int64_t block = from * row;
  for (int64_t axis = 0; axis < std::ssize(view.sizes); ++axis) {
    if (axis != placement.axis && view.strides[axis] >= block)
      view.strides[axis] = view.strides[axis] / from * to;
  }
  view.sizes[placement.axis] = placement.size_for(to);
  view.offset = to == 0 ? 0 : view.offset / block * to * row + view.offset % block;
  return view;
}

at::Tensor slice_rows(const at::Tensor& plain, const Placement& placement, Range rows) {
  const auto [partition, axis, groups, unit] = placement;
  if (groups == 1) return plain.narrow(axis, rows.begin * unit, rows.size() * unit);
  return plain.unflatten(axis, {groups, -1})
      .narrow(axis + 1, rows.begin * unit, rows.size() * unit)
      .flatten(axis, axis + 1);
}

}  // namespace

at::Tensor make_sharded(const at::Tensor& local, const Placement& placement) {
  const at::Tensor memory = dense(local);
  Geometry geometry(memory);
  if (geometry.sizes[placement.axis] == 1) geometry.strides[placement.axis] = memory.numel();
  const Partition& partition = *placement.partition;
  return wrap_memory(State::sharded, memory, placement.partition,
                     geometry.strides[placement.axis] * placement.unit,
                     with_rows(geometry, placement, partition.own().size(), partition.size()));
}

at::Tensor empty_sharded(at::IntArrayRef sizes, at::IntArrayRef strides, const Placement& placement,
                         const at::TensorOptions& options) {
  const Partition& partition = *placement.partition;
  const int64_t count = c10::multiply_integers(sizes) / partition.size() * partition.own().size();
  return wrap_memory(State::sharded, at::empty({count}, options), placement.partition,
                     strides[placement.axis] * placement.unit, {sizes, strides});
}

at::Tensor sharded_like(const at::Tensor& model, const Placement& placement, int64_t rows) {
  const Geometry all =
      with_rows(Geometry(dense(model)), placement, rows, placement.partition->size());
  return empty_sharded(all.sizes, all.strides, placement, model.options());
}

c10::DimVector strides_like(const at::Tensor& rows, int64_t axis, int64_t size) {
  c10::DimVector sizes(rows.sizes());
  sizes[axis] = size;
  c10::DimVector strides = c10::contiguous_strides(sizes);
  if (axis == 0 && rows.dim() > 1) {
    std::ranges::copy(at::infer_dense_strides(rows.sizes().slice(1), rows.strides().slice(1)),
                      strides.begin() + 1);
  }
  return strides;
}

at::Tensor from_local(const at::Tensor& local, const Placement& placement) {
  c10::DimVector sizes(local.sizes());
  sizes[placement.axis] = placement.size();
  return from_local(local, placement, c10::contiguous_strides(sizes));
}

at::Tensor from_local(const at::Tensor& local, const Placement& placement,
                      at::IntArrayRef strides) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Partition& partition = *placement.partition;
  if (partition.rows().size() == 1) return local;
  Geometry geometry(local.sizes(), strides);
  geometry.sizes[placement.axis] = placement.size();
  if (c10::multiply_integers(geometry.sizes) == 0) return local.new_empty(geometry.sizes);
  const Geometry own = with_rows(geometry, placement, partition.size(), partition.own().size());
  bool is_in_order = begins_storage(local);
  for (int64_t axis = 0; axis < local.dim(); ++axis)
    is_in_order &= local.size(axis) == 1 || local.stride(axis) == own.strides[axis];
  const at::Tensor memory =
      is_in_order ? local : at::empty_strided(own.sizes, own.strides, local.options()).copy_(local);
  const at::Tensor tensor =
      wrap_memory(State::sharded, memory, placement.partition,
                  geometry.strides[placement.axis] * placement.unit, geometry);
  return partition.size() == 1 ? whole(tensor, "a batch of one") : tensor;
}

at::Tensor make_partial(const at::Tensor& local, const PartitionPtr& partition) {
  if (local.numel() == 0 || partition->rows().size() == 1) return local;
  const at::Tensor memory = dense(local);
  return wrap_memory(State::partial, memory, partition, 0, Geometry(memory));
}

at::Tensor mark_rows(const at::Tensor& plain, const Placement& placement) {
  if (plain.key_set().has(kKey) || plain.layout() != at::kStrided || plain.is_nested() ||
      plain.numel() == 0 || !begins_storage(plain) || placement.partition->size() < 2) {
    return plain;
  }
  return wrap_memory(State::gathered, plain, placement.partition,
                     plain.stride(placement.axis) * placement.unit, Geometry(plain));
}

// A view is sharded if one axis runs through all the rows of one or more blocks, while each other
// axis either steps from block to block or stays within a step of that axis.
std::optional<Placement> placement_of(const at::Tensor& tensor) {
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  if (storage == nullptr || !storage->has_rows() || tensor.numel() == 0) return std::nullopt;
  if (storage->is_whole() && storage->partition()->mesh().has_ended) return std::nullopt;
  const auto item = static_cast<int64_t>(tensor.itemsize());
  if (storage->row_bytes() % item != 0) return std::nullopt;
  const int64_t row = storage->row_bytes() / item;
  const int64_t block = row * storage->partition()->size();
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  int64_t found = -1;
  int64_t reach = tensor.storage_offset() % block;
  for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    const int64_t stride = strides[axis];
    if (sizes[axis] == 1 || stride % block == 0) continue;
    if (found < 0 && sizes[axis] * stride % block == 0 && row % stride == 0) {
      found = axis;
    } else {
      reach += (sizes[axis] - 1) * stride;
    }
  }
  if (found < 0 || reach >= strides[found]) return std::nullopt;
  return Placement{storage->partition(), found, sizes[found] * strides[found] / block,
                   row / strides[found]};
}

bool is_partial(const at::Tensor& tensor) {
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  return storage != nullptr && storage->state() == State::partial;
}

bool is_whole(const at::Tensor& tensor) {
  const ShardedStorage* storage = ShardedStorage::of(tensor);
  return (storage != nullptr ? storage->is_whole() : !is_pooled(tensor)) || tensor.numel() == 0;
}

at::Tensor whole(const at::Tensor& tensor, std::string_view operation) {
  if (!tensor.key_set().has(kKey)) return tensor;
  ShardedStorage* storage = ShardedStorage::of(tensor);
  if (is_pooled(tensor)) return gathered(tensor, operation);
  if (storage == nullptr) return plain_alias(tensor, tensor.storage(), Geometry(tensor));
  if (tensor.numel() > 0) storage->make_whole(operation);
  return plain_alias(tensor, storage->memory().storage(), Geometry(tensor));
}

at::Tensor local_rows(const at::Tensor& tensor, const Placement& placement,
                      std::string_view operation) {
  const Partition& partition = *placement.partition;
  if (is_whole(tensor) || placement_of(tensor) != placement)
    return slice_rows(whole(tensor, operation), placement, partition.own());
  return plain_alias(
      tensor, ShardedStorage::of(tensor)->memory().storage(),
      with_rows(Geometry(tensor), placement, partition.size(), partition.own().size()));
}

at::Tensor stand_in_rows(const at::Tensor& tensor, const Placement& placement, int64_t rows,
                         int value) {
  if (is_whole(tensor)) return slice_rows(whole(tensor, ""), placement, {0, rows});
  const Geometry view = with_rows(Geometry(tensor), placement, placement.partition->size(), rows);
  int64_t count = 1;
  for (size_t axis = 0; axis < view.sizes.size(); ++axis)
    count += (view.sizes[axis] - 1) * view.strides[axis];
  return at::full({count}, value, tensor.options()).as_strided(view.sizes, view.strides);
}

at::Tensor local_term(const at::Tensor& tensor, const Partition& partition,
                      std::string_view operation) {
  if (is_partial(tensor))
    return plain_alias(tensor, ShardedStorage::of(tensor)->memory().storage(), Geometry(tensor));
  const at::Tensor value = whole(tensor, operation);
  return partition.is_first() ? value : at::Tensor();
}

// A rank may lack a tensor that another still has, since each collects its garbage in its own time.
void make_whole_together(const std::vector<at::Tensor>& tensors, Communicator& group,
                         c10::Device device, double most_bytes) {
  std::map<double, ShardedStorage*> storages;
  for (const at::Tensor& tensor : tensors) {
    ShardedStorage* storage = ShardedStorage::of(tensor);
    if (storage != nullptr && !is_whole(tensor) && storage->partition()->mesh().group == &group)
      storages.emplace(storage->number(), storage);
  }
  std::vector<double> numbers;
  numbers.reserve(storages.size());
  for (const auto& [number, storage] : storages) numbers.push_back(number);
  const auto counts =
      gather_numbers(group, device, {static_cast<double>(numbers.size()), most_bytes});
  if (std::ranges::min(counts).front() == 0) return;
  numbers.resize(static_cast<size_t>(std::ranges::max(counts).front()), INFINITY);
  const auto lists = gather_numbers(group, device, numbers);
  std::vector<ShardedStorage*> common;
  for (const auto& [number, storage] : storages) {
    const auto has_it = [wanted = number](const std::vector<double>& list) {
      return std::ranges::binary_search(list, wanted);
    };
    if (std::ranges::all_of(lists, has_it)) common.push_back(storage);
  }
  std::ranges::stable_sort(common, {}, &ShardedStorage::nbytes);
  for (const std::vector<double>& row : counts) most_bytes = std::min(most_bytes, row[1]);
  for (ShardedStorage* storage : common) {
    most_bytes -= static_cast<double>(storage->nbytes());
    if (most_bytes >= 0) storage->make_whole("a tensor that the script keeps");
  }
}

}  // namespace abreast::engine::sharding
