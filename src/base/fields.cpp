#include "base/fields.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace abreast::engine {

Error Field::error(const std::string& problem) const {
  return bad_input("{}: {}", file_, path_.empty() ? problem : path_.substr(1) + " " + problem);
}

Field Field::child(const Json& value, const std::string& step) const {
  Field field(value, file_);
  field.path_ = path_ + step;
  return field;
}

void Field::check_format(int known) const {
  const int64_t format = (*this)["format"].integer(1);
  if (format <= known) return;
  throw error(
      fmt::format("it has format {}, and this version of Abreast reads up to {}", format, known));
}

const Field& Field::with_keys(std::initializer_list<std::string_view> keys) const {
  for (const auto& [key, field] : entries()) {
    if (std::ranges::count(keys, key) > 0) continue;
    throw field.error("is not known")
        .with_hint(fmt::format("did you mean '{}'?", nearest(key, {keys.begin(), keys.end()})));
  }
  return *this;
}

bool Field::has(const std::string& key) const {
  return value_->contains(key);
}

Field Field::operator[](const std::string& key) const {
  if (!has(key)) throw child(*value_, "." + key).error("is missing");
  return child(value_->at(key), "." + key);
}

std::vector<Field> Field::items() const {
  if (!value_->is_array()) throw error("must be a list");
  std::vector<Field> items;
  for (const Json& item : *value_) items.push_back(child(item, fmt::format("[{}]", items.size())));
  return items;
}

std::vector<std::pair<std::string, Field>> Field::entries() const {
  if (!value_->is_object()) throw error("must be an object");
  std::vector<std::pair<std::string, Field>> entries;
  for (const auto& [key, item] : value_->items()) entries.emplace_back(key, child(item, "." + key));
  return entries;
}

bool Field::is_null() const {
  return value_->is_null();
}

bool Field::is_text() const {
  return value_->is_string();
}

bool Field::flag() const {
  if (!value_->is_boolean()) throw error("must be true or false");
  return value_->get<bool>();
}

std::string Field::text() const {
  if (!is_text()) throw error("must be a string");
  return value_->get<std::string>();
}

int64_t Field::integer(int64_t least, int64_t most) const {
  const double number = value_->is_number() ? value_->get<double>() : NAN;
  if (number >= static_cast<double>(least) && number <= static_cast<double>(most) &&
      number == std::floor(number)) {
    return static_cast<int64_t>(number);
  }
  throw error(fmt::format("must be a whole number from {} to {}", least, most));
}

double Field::number() const {
  if (!value_->is_number()) throw error("must be a number");
  return value_->get<double>();
}

double Field::amount() const {
  if (!value_->is_number() || *value_ < 0 || *value_ > 1e18) {
    throw error("must be a number from 0 to 1e18");
  }
  return value_->get<double>();
}

double Field::positive() const {
  if (amount() < 1e-18) throw error("must be above 0");
  return amount();
}

}  // namespace abreast::engine
