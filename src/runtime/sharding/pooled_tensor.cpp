#include "runtime/sharding/pooled_tensor.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/strides.h>

#include "runtime/sharding/geometry.h"
#include "runtime/sharding/pool.h"
#include "runtime/sharding/sharded_tensor.h"

namespace abreast::engine::sharding {
namespace {

at::Tensor pooled_on(PooledStorage::Ptr storage, const Geometry& geometry) {
  // The keys say whether it is an inference tensor, as those of any new tensor do.
  const at::Tensor plain =
      at::empty({0}, at::TensorOptions(storage->type()).device(storage->device()));
  return tensor_on(c10::Storage(std::move(storage)), plain.key_set().add(kKey), plain.dtype(),
                   geometry);
}

}  // namespace

bool covers_storage(const at::Tensor& tensor) {
  const PooledStorage* storage = PooledStorage::of(tensor);
  return storage != nullptr && tensor.scalar_type() == storage->type() &&
         tensor.numel() == storage->layout()->size && tensor.is_non_overlapping_and_dense() &&
         !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor make_pooled(std::shared_ptr<const ShardLayout> layout, const at::Tensor& shard,
                       at::IntArrayRef sizes, bool is_parameter) {
  return pooled_on(c10::make_intrusive<PooledStorage>(std::move(layout), shard, is_parameter),
                   {sizes, c10::contiguous_strides(sizes)});
}

at::Tensor pooled_like(const at::Tensor& model, const at::Tensor& shard) {
  return pooled_on(c10::make_intrusive<PooledStorage>(PooledStorage::of(model)->layout(), shard,
                                                      /*is_parameter=*/false),
                   Geometry(model));
}

at::Tensor pooled_zeros_like(const at::Tensor& model, at::ScalarType type) {
  const int64_t size = PooledStorage::of(model)->layout()->own().size();
  return pooled_like(model, at::zeros({size}, model.options().dtype(type)));
}

at::Tensor lazy_cast(const at::Tensor& parameter, at::ScalarType type) {
  auto cast = c10::make_intrusive<PooledStorage>(PooledStorage::of(parameter)->shared(), type);
  cast->pool().note_cast(cast);
  return pooled_on(std::move(cast), Geometry(parameter));
}

// A view may have another type than its storage, and so other units.
Range span_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  int64_t end = tensor.storage_offset() + 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    end += (tensor.size(axis) - 1) * tensor.stride(axis);
  const auto item = static_cast<int64_t>(tensor.itemsize());
  const auto unit = static_cast<int64_t>(c10::elementSize(PooledStorage::of(tensor)->type()));
  return {tensor.storage_offset() * item / unit, divide_up(end * item, unit)};
}

at::Tensor view_of_copy(const at::Tensor& tensor, const at::Tensor& flat, int64_t first) {
  Geometry geometry(tensor);
  const auto before = (first - flat.storage_offset()) * static_cast<int64_t>(flat.itemsize());
  geometry.offset =
      tensor.numel() == 0 ? 0 : geometry.offset - before / static_cast<int64_t>(tensor.itemsize());
  // The copy may be on the host.
  const c10::DispatchKeySet signs({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
  return tensor_on(flat.storage(), flat.key_set() | (tensor.key_set() & signs), tensor.dtype(),
                   geometry);
}

at::Tensor gathered(const at::Tensor& tensor, std::string_view operation) {
  PooledStorage& storage = *PooledStorage::of(tensor);
  storage.pool().before_operator();
  const Range span = span_of(tensor);
  return view_of_copy(tensor, storage.pool().gather(storage, span, operation), span.begin);
}

void accumulate(const at::Tensor& sum, const at::Tensor& gradient) {
  PooledStorage* storage = PooledStorage::of(sum);
  if (storage == nullptr || !sum.is_contiguous() || gradient.layout() != at::kStrided ||
      (is_pooled(gradient) && covers_storage(sum))) {
    sum.add_(gradient);
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Range span = span_of(sum);
  if (is_partial(gradient)) {
    const Partition& ranks = *ShardedStorage::of(gradient)->partition();
    const at::Tensor terms = local_term(gradient, ranks, "a gradient").contiguous().view(-1);
    storage->pool().reduce_scatter({storage->shared(), span, terms, gradient});
    return;
  }
  const at::Tensor values = whole(gradient, "a gradient").reshape(-1);
  const Range held = storage->layout()->own();
  const Range own = intersection(span, held);
  const at::Tensor shard = elements_of(storage->write(), held.begin, own);
  shard.add_(elements_of(values, span.begin, own).to(shard.device()));
}

}  // namespace abreast::engine::sharding
