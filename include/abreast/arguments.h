#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#define ABREAST_PUBLIC __attribute__((visibility("default")))

namespace abreast {

// Reports a problem with the user's files or options. It ends the program with exit status 2.
class ABREAST_PUBLIC BadInput : public std::runtime_error {
 public:
  explicit BadInput(const std::string& message, std::string hint = "")
      : std::runtime_error(message), hint_(std::move(hint)) {}
  const std::string& hint() const { return hint_; }

 private:
  std::string hint_;
};

struct Object;

// Holds the value of an option or of a layer's setting.
struct Argument {
  Argument(bool flag) : value(flag) {}
  Argument(std::integral auto number) : value(static_cast<int64_t>(number)) {}
  Argument(double number) : value(number) {}
  Argument(const char* text) : value(std::string(text)) {}
  Argument(std::string text) : value(std::move(text)) {}
  Argument(std::initializer_list<int64_t> sizes) : value(std::vector(sizes)) {}
  Argument(std::shared_ptr<const Object> object) : value(std::move(object)) {}

  std::variant<bool, int64_t, double, std::string, std::vector<int64_t>,
               std::shared_ptr<const Object>>
      value;
};

// A list of names and values, such as {{"epochs", 3}, {"devices", "gpu:0,gpu:1"}}.
using Arguments = std::vector<std::pair<std::string, Argument>>;

struct Object {
  std::string kind;
  Arguments settings;
};

// Returns a setting that has settings of its own. Use it for a regularizer, as in object("L2",
// {{"l2", 1e-4}}), or for the layer inside a wrapper such as Bidirectional.
inline Argument object(std::string kind, Arguments settings) {
  return std::make_shared<const Object>(Object{std::move(kind), std::move(settings)});
}

}  // namespace abreast
