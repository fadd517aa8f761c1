#pragma once

// NumPy's .npy format, versions 1 to 3.

#include <string>
#include <string_view>

#include "core/data/array.h"

namespace abreast::engine {

inline bool is_npy(std::string_view bytes) {
  return bytes.starts_with("\x93NUMPY");
}

// Reads the header. The result lacks only its descriptor.
ArraySource parse_npy(std::string_view bytes, const std::string& name);

// The bytes that go before a float32 array.
std::string npy_header(const Shape& shape);

}  // namespace abreast::engine
