#include <abreast/text_files.h>

#include <algorithm>

#include "base/error.h"
#include "core/data/columns.h"
#include "core/data/csv.h"
#include "core/data/input_text.h"

namespace abreast {

using namespace engine;

namespace {

// Of the columns in a header. Nothing unless the record names each of them once.
std::optional<std::vector<size_t>> places_in(const CsvRecords& record,
                                             const std::vector<std::string>& columns) {
  std::vector<std::string> names;
  for (const std::string_view cell : record.cells()) names.push_back(folded_name(cell_text(cell)));
  std::vector<size_t> places;
  for (const std::string& column : columns) {
    if (std::ranges::count(names, folded_name(column)) != 1) return std::nullopt;
    places.push_back(std::ranges::find(names, folded_name(column)) - names.begin());
  }
  return places;
}

std::vector<CsvRow> rows_below(CsvRecords& records, const std::vector<size_t>& places) {
  const std::vector<std::string_view> header = records.cells();
  const auto width_of = [](const std::vector<std::string_view>& cells) {
    auto width = std::ssize(cells);
    while (cells[width - 1].empty()) --width;  // no record is all empty
    return width;
  };
  std::vector<CsvRow> rows;
  while (records.next()) {
    const std::vector<std::string_view>& cells = records.cells();
    if (cells == header) continue;  // as where files were joined
    CsvRow& row = rows.emplace_back(CsvRow{.line = records.line()});
    for (const size_t place : places)
      row.cells.push_back(place < cells.size() ? cell_text(cells[place]) : "");
    if (std::ssize(cells) < width_of(header)) row.fault = "it has too few columns";
    if (width_of(cells) > width_of(header)) {
      row.fault = fmt::format("it has too many columns; a text with {:?} in it needs quotes",
                              records.delimiter());
    }
  }
  return rows;
}

}  // namespace

std::vector<std::string> read_lines(const std::string& path) try {
  return InputText(path).lines();
} catch (const Error& error) {
  throw BadInput(error.what(), error.hint());
}

std::vector<CsvRow> read_csv(const std::string& path, const std::vector<std::string>& columns) try {
  const InputText file(path);
  for (const char delimiter : {',', ';', '\t', '|'}) {
    for (CsvRecords records(file.text(), delimiter);
         records.next() && records.line() <= kRowsToJudgeBy;) {
      if (const auto places = places_in(records, columns)) return rows_below(records, *places);
    }
  }
  throw bad_input("{} does not name its columns {}, once each", path, fmt::join(columns, " and "))
      .with_hint(fmt::format("it needs a header such as: {}", fmt::join(columns, ",")));
} catch (const Error& error) {
  throw BadInput(error.what(), error.hint());
}

}  // namespace abreast
