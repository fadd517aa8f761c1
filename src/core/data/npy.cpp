#include "core/data/npy.h"

#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

Error damaged_header(const std::string& name) {
  return bad_input("{} is truncated or damaged: its .npy header cannot be read", name);
}

// The header is a Python dictionary with three entries. Returns the text from one's value on.
std::string_view value_of(std::string_view header, std::string_view key, const std::string& name) {
  const size_t colon = header.find(':', header.find(key));
  if (colon == std::string_view::npos) throw damaged_header(name);
  return trim(header.substr(colon + 1));
}

ElementType parse_type(std::string_view value, const std::string& name) {
  if (value.starts_with('[')) {
    throw bad_input("{} holds records with named fields, not plain numbers", name);
  }
  const size_t close = value.find_first_of("'\"", 1);
  if (close == std::string_view::npos || close < 3) throw damaged_header(name);
  const std::string_view code = value.substr(1, close - 1);
  const ElementType type{.kind = code[1],
                         .size = parse_number<int>(code.substr(2)).value_or(0),
                         .big_endian = code[0] == '>'};
  if (type.is_supported()) return type;
  throw bad_input("{} holds {}, not real numbers", name,
                  type.kind == 'O' ? "pickled Python objects" : fmt::format("the type '{}'", code))
      .with_hint("save it as numbers: numpy.save(path, array.astype('float32'))");
}

Shape parse_shape(std::string_view value, const std::string& name) {
  const size_t close = value.find(')');
  if (!value.starts_with('(') || close == std::string_view::npos) throw damaged_header(name);
  std::vector<std::string> sizes = split(value.substr(1, close - 1), ',');
  if (sizes.back().empty()) sizes.pop_back();
  Shape shape;
  for (std::string& text : sizes) {
    if (text.ends_with('L')) text.pop_back();  // as Python 2 wrote it
    shape.push_back(parse_number<int64_t>(text).value_or(-1));
    if (shape.back() < 0) throw damaged_header(name);
  }
  return shape;
}

}  // namespace

ArraySource parse_npy(std::string_view bytes, const std::string& name) {
  if (bytes.size() < 12 || bytes[6] < 1 || bytes[6] > 3) throw damaged_header(name);
  const size_t length_size = bytes[6] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, &bytes[8], length_size);
  const std::string_view header = bytes.substr(8 + length_size, length);
  if (header.size() != length) throw damaged_header(name);

  const std::string_view order = value_of(header, "fortran_order", name);
  if (!order.starts_with("True") && !order.starts_with("False")) throw damaged_header(name);
  return {.name = name,
          .offset = static_cast<int64_t>(8 + length_size + length),
          .type = parse_type(value_of(header, "descr", name), name),
          .shape = parse_shape(value_of(header, "shape", name), name),
          .column_major = order.starts_with("True")};
}

std::string npy_header(const Shape& shape) {
  constexpr int64_t kPrefixSize = 10;
  std::string text =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': {}, }}", format_shape(shape));
  const int64_t length = round_up(kPrefixSize + std::ssize(text) + 1, 64) - kPrefixSize;
  text.resize(length - 1, ' ');
  return fmt::format("\x93NUMPY\x01{:c}{:c}{:c}{}\n", '\0', static_cast<char>(length % 256),
                     static_cast<char>(length / 256), text);
}

}  // namespace abreast::engine
