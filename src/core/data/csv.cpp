#include "core/data/csv.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <utility>

#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr std::string_view kNoBreakSpace = "\xC2\xA0";

std::string_view without_spaces(std::string_view cell) {
  const auto is_space = [](char c) { return c == ' ' || c == '\t'; };
  while (!cell.empty() && (is_space(cell.front()) || cell.starts_with(kNoBreakSpace))) {
    cell.remove_prefix(is_space(cell.front()) ? 1 : 2);
  }
  while (!cell.empty() && (is_space(cell.back()) || cell.ends_with(kNoBreakSpace))) {
    cell.remove_suffix(is_space(cell.back()) ? 1 : 2);
  }
  return cell;
}

// Most numbers in a table have few digits and no exponent. Those are one exact division of two
// float32 values, which rounds as the general algorithm does (Clinger, 1990).
std::optional<float> short_decimal(std::string_view cell, char decimal_mark) {
  constexpr std::array kPowers{1e0F, 1e1F, 1e2F, 1e3F, 1e4F, 1e5F, 1e6F, 1e7F, 1e8F, 1e9F};
  const bool is_negative = cell.starts_with('-');
  if (is_negative) cell.remove_prefix(1);
  if (cell.size() > 9) return std::nullopt;
  uint32_t digits = 0;
  size_t mark = cell.size();
  for (size_t i = 0; i < cell.size(); ++i) {
    if (const auto digit = static_cast<uint32_t>(cell[i] - '0'); digit < 10) {
      digits = 10 * digits + digit;
    } else if (cell[i] == decimal_mark && mark == cell.size()) {
      mark = i;
    } else {
      return std::nullopt;
    }
  }
  const bool has_mark = mark < cell.size();
  if (digits > 1 << 24 || cell.size() == (has_mark ? 1 : 0)) return std::nullopt;
  const float value = static_cast<float>(digits) / kPowers[has_mark ? cell.size() - 1 - mark : 0];
  return is_negative ? -value : value;
}

}  // namespace

bool CsvRecords::at_cell_end() const {
  return place_ == text_.size() || text_[place_] == delimiter_ || text_[place_] == '\n' ||
         text_[place_] == '\r';
}

// Nothing unless its closing quote comes soon, and ends the cell.
std::optional<std::string_view> CsvRecords::quoted_cell() {
  constexpr size_t kLongest = 1 << 12;
  const std::string_view rest = text_.substr(place_ + 1, kLongest);
  size_t close = rest.find('"');
  while (close != std::string_view::npos && rest.substr(close).starts_with("\"\""))
    close = rest.find('"', close + 2);
  if (close == std::string_view::npos) return std::nullopt;
  const size_t start = std::exchange(place_, place_ + close + 2);
  while (!at_cell_end() && text_[place_] == ' ') ++place_;
  if (!at_cell_end()) {
    place_ = start;
    return std::nullopt;
  }
  const std::string_view inside = rest.substr(0, close);
  lines_passed_ += std::ranges::count(inside, '\n');
  return inside;
}

std::string_view CsvRecords::next_cell() {
  while (place_ < text_.size() && text_[place_] == ' ') ++place_;
  if (place_ < text_.size() && text_[place_] == '"') {
    if (const std::optional<std::string_view> inside = quoted_cell())
      return without_spaces(*inside);
  }
  const size_t start = place_;
  while (!at_cell_end()) ++place_;
  return without_spaces(text_.substr(start, place_ - start));
}

bool CsvRecords::next() {
  while (place_ < text_.size()) {
    line_ = ++lines_passed_;
    cells_.clear();
    for (bool has_more = true; has_more;) {
      cells_.push_back(next_cell());
      has_more = place_ < text_.size() && text_[place_] == delimiter_;
      if (place_ < text_.size()) ++place_;
    }
    if (text_[place_ - 1] == '\r' && text_.substr(place_).starts_with('\n')) ++place_;
    if (delimiter_ == ' ' && cells_.back().empty()) cells_.pop_back();
    if (!std::ranges::all_of(cells_, &std::string_view::empty)) return true;
  }
  return false;
}

std::string cell_text(std::string_view cell) {
  std::string text;
  for (size_t i = 0; i < cell.size(); i += cell.substr(i).starts_with("\"\"") ? 2 : 1)
    text += cell[i];
  return text;
}

std::optional<float> cell_number(std::string_view cell, char decimal_mark) {
  if (const std::optional<float> value = short_decimal(cell, decimal_mark)) return value;
  if (cell.starts_with('+') && !cell.starts_with("+-")) cell.remove_prefix(1);
  std::string with_point;
  if (decimal_mark != '.') {
    if (cell.find('.') != std::string_view::npos) return std::nullopt;
    with_point = cell;
    std::ranges::replace(with_point, decimal_mark, '.');
    cell = with_point;
  }
  // By way of float64, as NumPy reads it: what is too small for float32 is 0, and no error.
  double value = 0;
  const char* end = std::to_address(cell.end());
  const auto [stop, problem] = std::from_chars(std::to_address(cell.begin()), end, value);
  const auto rounded = static_cast<float>(value);
  if (problem != std::errc() || stop != end || !std::isfinite(rounded)) return std::nullopt;
  return rounded;
}

std::optional<bool> cell_truth(std::string_view cell) {
  const std::string word = lowercase(cell.substr(0, 6));
  return word == "true" || word == "false" ? std::optional(word == "true") : std::nullopt;
}

}  // namespace abreast::engine
