#pragma once

#include <string>

#include "base/file.h"

namespace abreast::engine {

bool is_parquet(const Path& path);

// The one that ABREAST_PYTHON names, or else python3.
std::string default_python();

// Returns a temporary CSV file with a header, in which every number is exact. pandas writes that,
// in this Python, because the distributions have no package of Parquet's C++ library.
Descriptor parquet_as_csv(const Path& path, const std::string& python);

}  // namespace abreast::engine
