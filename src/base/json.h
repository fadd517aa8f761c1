#pragma once

// Only the declaration: nlohmann/json.hpp is slow to compile, and most files need no more.
#include <nlohmann/json_fwd.hpp>

#include <string>
#include <string_view>

namespace abreast::engine {

using Json = nlohmann::ordered_json;

// Parses a user's JSON. `name` is for errors.
Json parse_json(std::string_view text, std::string_view name);

// The same with no limit on the length, for the files that a run writes itself.
Json parse_unbounded_json(std::string_view text, std::string_view name);

// A message of the JSON library, without its code and cut to a readable length.
std::string_view json_problem(std::string_view message);

// These never throw: bytes that are not UTF-8, as a file's name may have, are replaced.
std::string to_line(const Json& value);
std::string to_pretty(const Json& value);

}  // namespace abreast::engine
