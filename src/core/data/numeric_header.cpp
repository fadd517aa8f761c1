#include "core/data/numeric_header.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace abreast::engine {
namespace {

// So many numbers are in order by chance in one row of 20,000.
constexpr size_t kLongRun = 8;
// Fewer rows than this say little about a column's range.
constexpr size_t kEnoughRows = 5;

using Numbers = std::vector<double>;

bool is_monotonic(const Numbers& row) {
  return std::ranges::adjacent_find(row, std::greater_equal()) == row.end() ||
         std::ranges::adjacent_find(row, std::less_equal()) == row.end();
}

// Names such as 0.33, 0.67, 1.00 are rounded, but a short row would often be that close by chance.
bool is_evenly_spaced(const Numbers& row) {
  if (row.size() < 3 || row[0] == row[1]) return false;
  const double step = row[1] - row[0];
  const double tolerance = row.size() > 4 ? 0.04 : 0.001;
  const auto breaks = [&](double a, double b) { return std::abs((b - a) / step - 1) > tolerance; };
  return std::ranges::adjacent_find(row, breaks) == row.end();
}

bool is_whole(const Numbers& row) {
  return std::ranges::all_of(row, [](double value) { return value == std::floor(value); });
}

bool counts_up(const Numbers& row) {
  return is_whole(row) && std::ranges::adjacent_find(
                              row, [](double a, double b) { return b != a + 1; }) == row.end();
}

// Whether most of the row lies outside its columns' ranges, by more than `times` their widths.
bool lies_apart(const Numbers& row, const std::vector<Numbers>& others, double times) {
  size_t outside = 0;
  for (size_t i = 0; i < row.size(); ++i) {
    const auto [least, most] =
        std::ranges::minmax_element(others, {}, [&](const Numbers& other) { return other[i]; });
    const double margin = times * ((*most)[i] - (*least)[i]);
    if (row[i] < (*least)[i] - margin || row[i] > (*most)[i] + margin) ++outside;
  }
  return 4 * outside > 3 * row.size();
}

}  // namespace

FirstRow judge_first_row(const RowOfNumbers& first, std::span<const RowOfNumbers> below) {
  Numbers row;
  std::vector<Numbers> others(below.size());
  for (size_t column = 0; column < first.size(); ++column) {
    if (!first[column]) continue;
    row.push_back(*first[column]);
    for (size_t i = 0; i < below.size(); ++i)
      others[i].push_back(column < below[i].size() ? below[i][column].value_or(0) : 0);
  }
  if (row.size() < 2 || others.empty() || !is_monotonic(row)) return FirstRow::sample;

  const bool has_ranges = others.size() >= kEnoughRows;
  if ((is_evenly_spaced(row) || row.size() >= kLongRun) && has_ranges &&
      lies_apart(row, others, 10))
    return FirstRow::header;

  const bool is_regular =
      (is_evenly_spaced(row) && std::ranges::none_of(others, is_evenly_spaced)) ||
      (row.size() >= kLongRun && std::ranges::none_of(others, is_monotonic));
  const bool is_numbering =
      counts_up(row) && (row.size() > 2 ? !counts_up(others.back())
                                        : row[0] == 0 && std::ranges::none_of(others, is_whole));
  if (is_regular || is_numbering || (has_ranges && lies_apart(row, others, 2)))
    return FirstRow::doubtful;
  return FirstRow::sample;
}

}  // namespace abreast::engine
