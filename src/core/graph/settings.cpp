#include "core/graph/settings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace abreast::engine {
namespace {

std::string abridged(const Json& value) {
  if (const std::string name = text_field(value, "class_name"); !name.empty()) {
    const std::string function = text_field(value, "config");
    return function.empty() ? name : function;
  }
  const std::string text = to_line(value);
  return text.size() > 60 ? text.substr(0, 57) + "..." : text;
}

// Returns false unless the lists are all alike, and end in numbers.
bool collect(const Json& wrapped, size_t axis, Settings::Numbers& numbers) {
  const Json& value = unwrapped(wrapped);
  if (value.is_number() || value.is_boolean()) {
    numbers.values.push_back(value.is_number() ? value.get<double>()
                                               : static_cast<double>(value.get<bool>()));
    return axis == numbers.shape.size();
  }
  if (!value.is_array() || value.empty()) return false;
  if (numbers.values.empty()) numbers.shape.push_back(std::ssize(value));
  return axis < numbers.shape.size() && numbers.shape[axis] == std::ssize(value) &&
         std::ranges::all_of(
             value, [&](const Json& item) { return collect(item, axis + 1, numbers); });
}

bool collect(const Json& wrapped, Shape& sizes) {
  const Json& value = unwrapped(wrapped);
  if (value.is_array()) {
    return std::ranges::all_of(value, [&](const Json& item) { return collect(item, sizes); });
  }
  if (!value.is_null() && !value.is_number_integer()) return false;
  sizes.push_back(value.is_null() ? kAnySize : value.get<int64_t>());
  return sizes.back() >= INT32_MIN && sizes.back() <= INT32_MAX;
}

}  // namespace

std::string text_field(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

bool is_custom(const Json& object) {
  const std::string module = text_field(object, "module");
  if (text_field(object, "registered_name").find('>') != std::string::npos) return true;
  if (module.empty()) return object.contains("module") && object.contains("registered_name");
  return module != "keras" && module != "builtins" && !module.starts_with("keras.");
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): it is a view, as operator[] gives
const Json& unwrapped(const Json& value) {
  const std::string wrapper = text_field(value, "class_name");
  if (wrapper == "__tuple__" && value.contains("items")) return value["items"];
  if (!value.contains("config")) return value;
  const Json& inside = value["config"];
  if (wrapper == "__tuple__") return inside;
  const bool is_array = wrapper == "__numpy__" || wrapper == "__tensor__";
  return is_array && inside.contains("value") ? inside["value"] : value;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

Settings::Settings(const Json& object, std::string_view role) {
  Json options = Json::object();
  class_name_ = object.is_string() ? object.get<std::string>() : text_field(object, "class_name");
  if (class_name_ == "function") {
    class_name_ = text_field(object, "config");
  } else if (object.contains("config")) {
    options = object["config"];
  }
  if (class_name_.empty() || !options.is_object()) {
    throw bad_input("{} should be a name or a Keras object, but is {}", role, abridged(object));
  }
  const std::string name = text_field(options, "name");
  owner_ = name.empty() ? fmt::format("{} '{}'", role, class_name_)
                        : fmt::format("{} '{}' ({})", role, name, class_name_);
  if (is_custom(object)) {
    throw bad_input("{} is custom Python code, which a model file does not hold", owner_);
  }
  options_ = std::make_shared<const Json>(std::move(options));
}

Settings Settings::parse(std::string_view json, std::string_view role) {
  return {parse_json(json, role), role};
}

std::vector<Settings> Settings::list(const Json& objects, std::string_view role) {
  std::vector<Settings> all;
  for (const Json& object : objects) all.emplace_back(object, role);
  return all;
}

std::string Settings::kind() const {
  std::string kind = lowercase(class_name_);
  std::erase(kind, '_');
  return kind;
}

bool Settings::has(const std::string& key) const {
  return options_->contains(key) && !options_->at(key).is_null();
}

bool Settings::is_null(const std::string& key) const {
  return options_->contains(key) && options_->at(key).is_null();
}

const Json* Settings::take(const std::string& key, bool required) {
  read_.insert(key);
  if (has(key)) return &unwrapped(options_->at(key));
  if (required) throw bad_input("{} lacks the option {}", owner_, key);
  return nullptr;
}

Error Settings::malformed(const std::string& key, std::string_view expected) const {
  return bad_input("{}: {} must be {}, but is {}", owner_, key, expected,
                   abridged(options_->value(key, Json())));
}

Error Settings::unsupported(const std::string& key) const {
  return bad_input("{}: {}={} is not supported", owner_, key,
                   abridged(options_->value(key, Json())));
}

bool Settings::flag(const std::string& key, bool fallback) {
  const Json* value = take(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) throw malformed(key, "true or false");
  return value->get<bool>();
}

int64_t Settings::integer(const std::string& key, std::optional<int64_t> fallback) {
  const Json* value = take(key, !fallback);
  if (value == nullptr) return fallback.value_or(0);
  if (!value->is_number_integer()) throw malformed(key, "a whole number");
  return value->get<int64_t>();
}

int64_t Settings::positive(const std::string& key) {
  const int64_t value = integer(key);
  if (value <= 0 || value > INT32_MAX) throw malformed(key, "positive and below 2^31");
  return value;
}

double Settings::number(const std::string& key, std::optional<double> fallback) {
  const Json* value = take(key, !fallback);
  if (value == nullptr) return fallback.value_or(0);
  if (value->is_object()) throw unsupported(key);
  if (!value->is_number()) throw malformed(key, "a number");
  return value->get<double>();
}

double Settings::fraction(const std::string& key, std::optional<double> fallback) {
  const double value = number(key, fallback);
  if (value < 0 || value >= 1) throw malformed(key, "at least 0 and below 1");
  return value;
}

std::string Settings::text(const std::string& key, const std::string& fallback) {
  const Json* value = take(key);
  if (value == nullptr) return fallback;
  if (!value->is_string()) throw unsupported(key);
  return value->get<std::string>();
}

Settings::Numbers Settings::numbers(const std::string& key) {
  Numbers numbers;
  const Json* value = take(key);
  if (value != nullptr && !collect(*value, 0, numbers)) throw malformed(key, "numbers");
  return numbers;
}

Shape Settings::sizes(const std::string& key) {
  Shape sizes;
  const Json* value = take(key);
  if (value != nullptr && !collect(*value, sizes)) throw malformed(key, "whole numbers below 2^31");
  return sizes;
}

Settings Settings::nested(const std::string& key, const std::string& fallback) {
  const Json* value = take(key);
  return {value != nullptr ? *value : Json(fallback), fmt::format("{}: {}", owner_, key)};
}

void Settings::allow_only(const std::string& key, std::initializer_list<std::string_view> values) {
  const Json* value = take(key);
  if (value == nullptr) return;
  const auto matches = [&](std::string_view allowed) { return parse_json(allowed, key) == *value; };
  if (std::ranges::none_of(values, matches)) throw unsupported(key);
}

void Settings::skip(std::initializer_list<const char*> keys) {
  read_.insert(keys.begin(), keys.end());
}

void Settings::finish() const {
  for (const auto& [key, value] : options_->items()) {
    if (!value.is_null() && !read_.contains(key)) throw unsupported(key);
  }
}

std::string Settings::recipe() const {
  std::string recipe = class_name_;
  for (const auto& [key, value] : options_->items()) {
    if (key != "name" && !value.is_object()) recipe += fmt::format(" {}={}", key, to_line(value));
  }
  return recipe;
}

Json Settings::with(const std::string& key, const Json& value) const {
  Json object{{"class_name", class_name_}, {"config", *options_}};
  object["config"][key] = value;
  return object;
}

}  // namespace abreast::engine
