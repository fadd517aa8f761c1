#pragma once

#include "base/json.h"

namespace abreast {

// As parse_json, but of any length. It is for what a run wrote of itself, which grows with its
// history.
Json parse_unbounded_json(std::string_view text, std::string_view name);

}  // namespace abreast
