#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

// The names of a table's columns, which stay with a model that was trained on it.
namespace abreast::engine {

inline constexpr int kColumnsFormat = 1;
inline constexpr const char* kColumnsFile = "columns.json";

// `names` are those of the input columns, in the order that the model takes them.
std::string columns_text(const std::vector<std::string>& names);
// Whether a file is meant as such a list, and does not merely have its usual name.
bool holds_columns(const Path& path);
std::vector<std::string> read_columns(const Path& path);

// The place of each of `wanted` among `names`, if it has one, and no place twice. The same
// spelling comes first. Failing that, letter case makes no difference, nor does a space in place
// of an underscore.
std::vector<std::optional<size_t>> match_names(const std::vector<std::string>& wanted,
                                               const std::vector<std::string>& names);
// What names that match have in common.
std::string folded_name(std::string_view name);

}  // namespace abreast::engine
