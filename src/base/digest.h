#pragma once

// XXH3 in 128 bits, as `xxh128sum` prints it. It detects damage and mix-ups, but is not
// cryptographic.

#include <functional>
#include <string>
#include <string_view>

#include "base/shape.h"

namespace abreast::engine {

std::string digest(std::string_view bytes);

// Of a file from `offset` on. `after_block` hears of each run of bytes that has been read.
std::string digest_file(int descriptor, std::string_view name, int64_t offset = 0,
                        const std::function<void(Range)>& after_block = {});

}  // namespace abreast::engine
