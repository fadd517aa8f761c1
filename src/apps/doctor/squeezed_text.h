#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace abreast::engine::doctor {

// A text without what pasting adds or changes: white space, quotation marks, the marks of Markdown,
// all but ASCII, the escapes of JSON and HTML, and a prefix that a line shares with the one before.
// So a message reads the same however it was wrapped, labelled or quoted.
class SqueezedText {
 public:
  void assign(std::string_view text);

  std::string_view view() const { return {characters_.data(), size_}; }
  // Where that character was in the text. The end maps to the end.
  size_t place(size_t index) const { return places_[index]; }

 private:
  std::string characters_;
  std::vector<uint32_t> places_;
  size_t size_ = 0;
};

// Takes the spaces and quotation marks out of a regular expression that is meant for such a text.
std::string squeeze_expression(std::string_view expression);

}  // namespace abreast::engine::doctor
