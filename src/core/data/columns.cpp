#include "core/data/columns.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/fields.h"
#include "base/text.h"

namespace abreast::engine {

std::string columns_text(const std::vector<std::string>& names) {
  return to_pretty({{"format", kColumnsFormat}, {"input_columns", names}});
}

bool holds_columns(const Path& path) {
  const Json json =
      Json::parse(decode_text(read_text(path).value_or("")), nullptr, /*allow_exceptions=*/false);
  return json.contains("format") && json.contains("input_columns");
}

std::vector<std::string> read_columns(const Path& path) {
  const Json json = parse_json(Mapping(open_input(path).get()).bytes(), path.string());
  const Field file(json, path);
  file.check_format(kColumnsFormat);
  std::vector<std::string> names;
  for (const Field& name : file["input_columns"].items()) names.push_back(name.text());
  return names;
}

std::string folded_name(std::string_view name) {
  std::string folded = lowercase(name);
  std::ranges::replace(folded, ' ', '_');
  return folded;
}

std::vector<std::optional<size_t>> match_names(const std::vector<std::string>& wanted,
                                               const std::vector<std::string>& names) {
  std::vector<std::optional<size_t>> places(wanted.size());
  std::vector<bool> is_taken(names.size());
  const auto match_by = [&](const auto& key) {
    std::multimap<std::string, size_t> left;
    for (size_t i = 0; i < names.size(); ++i) {
      if (!is_taken[i]) left.emplace(key(names[i]), i);
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
      const auto first = left.lower_bound(key(wanted[i]));
      if (places[i] || first == left.end() || first->first != key(wanted[i])) continue;
      places[i] = first->second;
      is_taken[first->second] = true;
      left.erase(first);
    }
  };
  match_by(std::identity());
  match_by(folded_name);
  return places;
}

}  // namespace abreast::engine
