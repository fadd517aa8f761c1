#include "core/data/idx.h"

#include <endian.h>

#include <cstring>

#include "base/error.h"

namespace abreast::engine {
namespace {

ElementType type_of(char code) {
  switch (code) {
    case 0x08:
      return {.kind = 'u', .size = 1};
    case 0x09:
      return {.kind = 'i', .size = 1};
    case 0x0B:
      return {.kind = 'i', .size = 2, .big_endian = true};
    case 0x0C:
      return {.kind = 'i', .size = 4, .big_endian = true};
    case 0x0D:
      return {.kind = 'f', .size = 4, .big_endian = true};
    case 0x0E:
      return {.kind = 'f', .size = 8, .big_endian = true};
    default:
      return {.size = 0};
  }
}

}  // namespace

bool is_idx(std::string_view bytes) {
  return bytes.size() >= 4 && bytes[0] == 0 && bytes[1] == 0 && type_of(bytes[2]).is_supported();
}

ArraySource parse_idx(std::string_view bytes, const std::string& name) {
  const int64_t rank = static_cast<unsigned char>(bytes[3]);
  ArraySource source{.name = name, .offset = 4 + 4 * rank, .type = type_of(bytes[2])};
  if (std::ssize(bytes) < source.offset) {
    throw bad_input("{} is truncated: its IDX header is incomplete", name);
  }
  for (int64_t axis = 0; axis < rank; ++axis) {
    uint32_t size = 0;
    std::memcpy(&size, &bytes[4 + 4 * axis], sizeof size);
    source.shape.push_back(be32toh(size));
  }
  return source;
}

}  // namespace abreast::engine
