#pragma once

#include <c10/core/StorageImpl.h>

// What a storage shows of itself while this rank has only a part of it.
namespace abreast::engine::sharding {

// An address at which nothing is ever mapped. Code that reads it crashes with an explanation.
at::DataPtr absent_pointer(c10::Device device);

// Has LibTorch call `materialize` before it hands out a pointer that may be written through, or
// stops that if it is null.
void set_materializer(c10::StorageImpl& storage, void (*materialize)(c10::StorageImpl*));

}  // namespace abreast::engine::sharding
