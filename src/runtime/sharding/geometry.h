#pragma once

#include "runtime/sharding/storage.h"

// Makes tensors straight from a storage, with no operator.
namespace abreast::engine::sharding {

struct Geometry {
  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset = 0;

  explicit Geometry(const at::Tensor& tensor) : Geometry(tensor.sizes(), tensor.strides()) {
    offset = tensor.storage_offset();
  }
  Geometry(at::IntArrayRef given_sizes, at::IntArrayRef given_strides) {
    sizes.append(given_sizes.begin(), given_sizes.end());
    strides.append(given_strides.begin(), given_strides.end());
  }
};

inline at::Tensor tensor_on(c10::Storage storage, c10::DispatchKeySet keys, caffe2::TypeMeta type,
                            const Geometry& geometry) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(geometry.sizes, geometry.strides,
                                                      geometry.offset);
  return tensor;
}

inline at::Tensor plain_alias(const at::Tensor& tensor, const c10::Storage& storage,
                              const Geometry& geometry) {
  return tensor_on(storage, tensor.key_set().remove(kKey), tensor.dtype(), geometry);
}

}  // namespace abreast::engine::sharding
