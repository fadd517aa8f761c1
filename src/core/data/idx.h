#pragma once

// The IDX format of MNIST and its relatives: two zero bytes, a type code, a rank, the sizes, and
// the elements, all big-endian.

#include <string>
#include <string_view>

#include "core/data/array.h"

namespace abreast::engine {

bool is_idx(std::string_view bytes);

// Reads the header. The result lacks only its descriptor.
ArraySource parse_idx(std::string_view bytes, const std::string& name);

}  // namespace abreast::engine
