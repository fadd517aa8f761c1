#include "agent/run/option_values.h"

#include <algorithm>
#include <map>

namespace abreast::engine::values {

int64_t count(Text text) {
  return number<int64_t>(text, "a whole number from 1 to 2147483647",
                         [](int64_t value) { return value >= 1 && value <= INT32_MAX; });
}

int small_number(Text text) {
  return number<int>(text, "a whole number from 0 to 65535",
                     [](int value) { return value >= 0 && value < 1 << 16; });
}

double amount(Text text) {
  return number<double>(text, "a number of 0 or more",
                        [](double value) { return value >= 0 && value < 1e30; });
}

double fraction(Text text) {
  return number<double>(text, "a fraction above 0 and below 1",
                        [](double f) { return f > 0 && f < 1; });
}

bool truth(Text text) {
  return choice<bool>(text, {{"true", true}, {"false", false}});
}

std::string name(Text text) {
  if (text.empty()) throw bad_input("expected a name, but it is empty");
  return std::string(text);
}

std::vector<std::string> names(Text text) {
  std::vector<std::string> all;
  std::ranges::transform(split(text, ','), std::back_inserter(all), name);
  return all;
}

std::vector<double> shares(Text text) {
  std::vector<double> weights;
  if (text == "even") return weights;
  std::ranges::transform(split(text, ','), std::back_inserter(weights), amount);
  if (std::ranges::max(weights) == 0) throw bad_input("at least one share must be above 0");
  return weights;
}

std::vector<int64_t> sizes(Text text) {
  std::vector<int64_t> all;
  for (const std::string& size : split(text, ',')) {
    all.push_back(parse_bytes(size).value_or(0));
    if (all.back() == 0) throw bad_input("expected a size such as 340MiB or 8GB, not '{}'", size);
  }
  return all;
}

std::optional<Seconds> duration(Text text) {
  const size_t unit = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::optional<double> amount = parse_number<double>(text.substr(0, unit));
  const std::map<std::string, double> units{{"", 1}, {"s", 1}, {"min", 60}, {"h", 3600}};
  const auto found = units.find(lowercase(trim(text.substr(unit))));
  if (!amount || *amount == 0 || found == units.end()) return std::nullopt;
  return Seconds(*amount * found->second);
}

Seconds deadline(Text text) {
  const std::optional<Seconds> time = duration(trim(text));
  if (time && *time >= Seconds(1)) return *time;
  throw bad_input("expected a time of a second or more, such as 90 or 10min, not '{}'", text);
}

}  // namespace abreast::engine::values
