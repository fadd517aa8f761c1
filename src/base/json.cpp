#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/limits.h"
#include "base/text.h"

namespace abreast::engine {

namespace {

// Copying and printing recurse, and adding a key takes longer with each that an object has.
void check_limits(std::string_view text, std::string_view name) {
  std::vector<int> keys;  // of each container that is open
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (c == '\\') ++i;
    if (in_string) continue;
    if (c == '{' || c == '[') keys.push_back(0);
    if (keys.empty()) continue;
    if (std::ssize(keys) > limits::kJsonDepth) {
      throw bad_input("{} nests more than {} levels deep", name, limits::kJsonDepth);
    }
    if (c == ':' && ++keys.back() > limits::kJsonKeys) {
      throw bad_input("{} has an object with more than {} keys", name,
                      format_count(limits::kJsonKeys));
    }
    if (c == '}' || c == ']') keys.pop_back();
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view name) {
  if (std::ssize(text) > limits::kJsonBytes) {
    throw bad_input("{} is more than {} of JSON", name, format_bytes(limits::kJsonBytes));
  }
  return parse_unbounded_json(text, name);
}

Json parse_unbounded_json(std::string_view text, std::string_view name) {
  const std::string decoded = decode_text(text);
  check_limits(decoded, name);
  try {
    return Json::parse(decoded);
  } catch (const Json::exception& error) {
    throw bad_input("{} is not valid JSON: {}", name, json_problem(error.what()));
  }
}

std::string_view json_problem(std::string_view message) {
  return message.substr(message.find("] ") + 2, 200);
}

std::string to_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string to_pretty(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace abreast::engine
