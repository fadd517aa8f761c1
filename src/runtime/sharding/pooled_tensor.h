#pragma once

#include "runtime/sharding/pooled_storage.h"

// Makes pooled tensors, and takes them apart. None of this is seen by autograd, and all ranks must
// make the same calls.
namespace abreast::engine::sharding {

inline bool is_pooled(const at::Tensor& tensor) {
  return PooledStorage::of(tensor) != nullptr;
}
// Whether it is pooled, and has each of its storage's elements once.
bool covers_storage(const at::Tensor& tensor);

// A contiguous tensor, of which `shard` has this rank's elements.
at::Tensor make_pooled(std::shared_ptr<const ShardLayout> layout, const at::Tensor& shard,
                       at::IntArrayRef sizes, bool is_parameter = false);
// One that lies as `model` does, which must cover its storage.
at::Tensor pooled_like(const at::Tensor& model, const at::Tensor& shard);
at::Tensor pooled_zeros_like(const at::Tensor& model, at::ScalarType type);
at::Tensor lazy_cast(const at::Tensor& parameter, at::ScalarType type);

// The run of its storage's elements within which a view lies.
Range span_of(const at::Tensor& tensor);
// The same view of `flat`, which is a plain copy of the storage from the element `first` on.
at::Tensor view_of_copy(const at::Tensor& tensor, const at::Tensor& flat, int64_t first = 0);
// A plain copy on the device. Only the view's span is gathered.
at::Tensor gathered(const at::Tensor& tensor, std::string_view operation);

// sum.add_(gradient), for any tensors. If the sum is pooled and the gradient partial, that is a
// reduce-scatter, which goes on in the background.
void accumulate(const at::Tensor& sum, const at::Tensor& gradient);

}  // namespace abreast::engine::sharding
