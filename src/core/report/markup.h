#pragma once

#include <string>
#include <string_view>

#include "base/text.h"

namespace abreast::engine {

// Text that stays text in HTML and SVG, in an element or an attribute.
inline std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : printable(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    safe += is_markup ? "&#" + std::to_string(c) + ';' : std::string(1, c);
  }
  return safe;
}

}  // namespace abreast::engine
