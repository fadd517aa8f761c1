#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace abreast::engine::doctor {

// Reads text as people paste it, a piece at a time: as UTF-8, and without colour codes.
class PastedText {
 public:
  PastedText(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {}

  // Empty at the end.
  std::string next();

  // The file as it is, if it is small and in UTF-8; otherwise empty.
  std::string_view original() const {
    return pieces_ == 1 && order_ == Order::none ? original_ : std::string_view();
  }

 private:
  enum class Order { none, little, big };  // of UTF-16

  std::string read_piece();
  std::string decoded(std::string bytes);
  void drop_escapes(std::string& text);

  int descriptor_;
  std::string name_;
  int64_t pieces_ = 0;
  Order order_ = Order::none;
  std::string original_;
  enum class Escape { outside, begun, within } escape_ = Escape::outside;
};

// 1 for a brace that opens, and -1 for one that closes.
constexpr int nesting_of(char c) {
  return (c == '{' ? 1 : 0) - (c == '}' ? 1 : 0);
}

struct Line {
  int64_t number = 0;
  std::string text;
};

// Without what kubectl, a launcher or a quoting mail has put in front.
std::vector<Line> lines_of(std::string_view text, int64_t first_number);

}  // namespace abreast::engine::doctor
