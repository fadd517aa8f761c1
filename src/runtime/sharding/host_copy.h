#pragma once

#include "runtime/sharding/pooled_storage.h"

namespace abreast::engine::sharding {

// All of a storage's elements, in a flat CPU tensor. It maps a temporary file, of which each host
// has one, so it takes memory only for the pages that are written to. It is a collective, and
// throws in every rank if any host's disk lacks the room.
at::Tensor map_host_copy(PooledStorage& storage);

}  // namespace abreast::engine::sharding
