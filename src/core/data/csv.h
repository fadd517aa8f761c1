#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace abreast::engine {

// How far into a table its header, its delimiter and its decimal mark are looked for.
inline constexpr int kRowsToJudgeBy = 200;

// The records of RFC 4180, with any delimiter and any line ends. A space as the delimiter stands
// for any run of spaces. Records with nothing in them are passed over.
class CsvRecords {
 public:
  CsvRecords(std::string_view text, char delimiter) : text_(text), delimiter_(delimiter) {}

  bool next();
  // Without their quotes and the spaces around them. A quote inside is still doubled.
  const std::vector<std::string_view>& cells() const { return cells_; }
  int64_t line() const { return line_; }
  char delimiter() const { return delimiter_; }

 private:
  std::string_view next_cell();
  std::optional<std::string_view> quoted_cell();
  bool at_cell_end() const;

  std::string_view text_;
  char delimiter_;
  size_t place_ = 0;
  int64_t line_ = 0;
  int64_t lines_passed_ = 0;
  std::vector<std::string_view> cells_;
};

// A cell's text, with each doubled quote as one.
std::string cell_text(std::string_view cell);

// The finite number that the whole of a cell spells, with this decimal mark.
std::optional<float> cell_number(std::string_view cell, char decimal_mark);

// True or False, in any letter case.
std::optional<bool> cell_truth(std::string_view cell);

}  // namespace abreast::engine
