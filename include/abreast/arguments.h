#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#define ABREAST_PUBLIC __attribute__((visibility("default")))

namespace abreast {

// The value of an option, or of a layer's setting.
struct Argument {
  Argument(bool flag) : value(flag) {}
  Argument(std::integral auto number) : value(static_cast<int64_t>(number)) {}
  Argument(double number) : value(number) {}
  Argument(const char* text) : value(std::string(text)) {}
  Argument(std::string text) : value(std::move(text)) {}
  Argument(std::initializer_list<int64_t> sizes) : value(std::vector(sizes)) {}

  std::variant<bool, int64_t, double, std::string, std::vector<int64_t>> value;
};

// Such as {{"epochs", 3}, {"devices", "gpu:0,gpu:1"}}.
using Arguments = std::vector<std::pair<std::string, Argument>>;

}  // namespace abreast
