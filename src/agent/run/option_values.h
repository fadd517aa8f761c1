#pragma once

#include <fmt/ranges.h>

#include <string>
#include <vector>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

// Each reads one kind of an option's value, or throws what it expected.
namespace abreast::engine::values {

using Text = std::string_view;

template <typename T>
T number(Text text, Text expected, bool (*valid)(T)) {
  const std::optional<T> value = parse_number<T>(trim(text));
  if (!value || !valid(*value)) throw bad_input("expected {}, not '{}'", expected, text);
  return *value;
}

template <typename T>
T choice(Text text, std::initializer_list<std::pair<Text, T>> choices) {
  std::vector<Text> names;
  for (const auto& [name, value] : choices) {
    if (name == lowercase(trim(text))) return value;
    names.push_back(name);
  }
  throw bad_input("expected {}, not '{}'", fmt::join(names, " or "), text);
}

int64_t count(Text text);
int small_number(Text text);
double amount(Text text);
double fraction(Text text);
bool truth(Text text);
std::string name(Text text);
std::vector<std::string> names(Text text);
std::vector<double> shares(Text text);
std::vector<int64_t> sizes(Text text);
// "90", "90s", "10min" or "1.5h".
std::optional<Seconds> duration(Text text);
Seconds deadline(Text text);

}  // namespace abreast::engine::values
