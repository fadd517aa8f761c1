#include "core/data/csv_layout.h"

#include <algorithm>
#include <map>
#include <span>

#include "base/error.h"
#include "base/text.h"
#include "core/data/column_choice.h"
#include "core/data/columns.h"
#include "core/data/csv.h"
#include "core/data/numeric_header.h"

namespace abreast::engine {
namespace {

using Cells = std::vector<std::string_view>;

struct Row {
  int64_t line;
  Cells cells;  // up to the last that is not empty
};

std::vector<Row> first_rows(std::string_view text, char delimiter) {
  std::vector<Row> rows;
  for (CsvRecords records(text, delimiter); rows.size() < kRowsToJudgeBy && records.next();) {
    Cells cells = records.cells();
    while (cells.back().empty()) cells.pop_back();
    // Excel's way to name the delimiter.
    if (!rows.empty() || !cells[0].starts_with("sep=")) rows.push_back({records.line(), cells});
  }
  return rows;
}

// Of the later rows, where titles cannot outvote the data.
size_t usual_width(const std::vector<Row>& rows) {
  std::map<size_t, int> counts;
  for (const Row& row : std::span(rows).subspan(rows.size() / 2)) ++counts[row.cells.size()];
  const auto rank = [](const auto& entry) { return std::pair(entry.second, entry.first); };
  return counts.empty() ? 0 : std::ranges::max_element(counts, {}, rank)->first;
}

std::optional<float> number_in(std::string_view cell) {
  const std::optional<float> number = cell_number(cell, '.');
  return number ? number : cell_number(cell, ',');
}

bool is_number(std::string_view cell) {
  return number_in(cell) || cell_truth(cell).has_value();
}

int64_t count_numbers(const std::vector<Row>& rows) {
  int64_t count = 0;
  for (const Row& row : rows) count += std::ranges::count_if(row.cells, is_number);
  return count;
}

// The one that finds most numbers. Commas lose a tie, because they may be decimal ones.
char find_delimiter(std::string_view text) {
  std::pair<int64_t, char> best{0, ','};
  for (const char candidate : {'\t', ';', ',', '|', ' '}) {
    const std::vector<Row> rows = first_rows(text, candidate);
    if (usual_width(rows) > 1 && count_numbers(rows) > best.first)
      best = {count_numbers(rows), candidate};
  }
  return best.second;
}

// "1,234" may be a thousand and more.
bool could_be_thousands(std::string_view cell) {
  if (cell.starts_with('-')) cell.remove_prefix(1);
  const size_t comma = cell.find(',');
  return comma >= 1 && comma <= 3 && cell.size() == comma + 4 && cell[0] != '0';
}

class Finder {
 public:
  Finder(std::string_view text, const std::string& name, const CsvOptions& options,
         const KnownColumns& known)
      : name_(name),
        options_(options),
        known_(known),
        layout_{.delimiter = find_delimiter(text)},
        rows_(first_rows(text, layout_.delimiter)) {
    if (count_numbers(rows_) == 0) throw bad_input("{} holds no rows of numbers", name);
    layout_.width = usual_width(rows_);
  }

  CsvLayout run() && {
    const size_t first = find_data();
    if (first == rows_.size()) throw bad_input("{} holds no rows of numbers", name_);
    layout_.first_line = rows_[first].line;
    const std::vector<std::string> remarks = choose_columns(layout_, name_, options_, known_);
    layout_.decimal_mark = find_decimal_mark(first);
    layout_.description = fmt::format(
        "{} from line {} on, {}", format_count(std::ssize(layout_.features), "column"),
        layout_.first_line, layout_.names.empty() ? "with no header" : "below a header");
    for (const std::string& remark : remarks) layout_.description += "; " + remark;
    return layout_;
  }

 private:
  static std::string name_in(std::string_view cell) {
    if (cell.starts_with('#')) cell = trim(cell.substr(1));  // as numpy.savetxt writes a header
    return cell_text(cell);
  }

  // Whether most of the cells that hold numbers in the last row are words here. A row with a bad
  // cell or two is still data, and is refused as that.
  bool is_words(const Cells& cells) const {
    const Cells& model = rows_.back().cells;
    int balance = 0;
    for (size_t i = 0; i < cells.size(); ++i) {
      const bool is_text_column = cells.size() == model.size() && !is_number(model[i]);
      if (cells[i].empty() || is_text_column) continue;
      balance += is_number(cells[i]) ? -1 : 1;
    }
    return balance > 0 && cells.size() == layout_.width;
  }

  static std::vector<std::string> names_in(const Row& row) {
    std::vector<std::string> names;
    std::ranges::transform(row.cells, std::back_inserter(names), name_in);
    return names;
  }

  bool names_the_label(const Row& row) const {
    const auto is_label = [&](std::string_view cell) { return name_in(cell) == options_.label; };
    return !options_.label.empty() && !is_number(options_.label) &&
           std::ranges::any_of(row.cells, is_label);
  }

  bool names_the_inputs(const Row& row) const {
    return !known_.inputs.empty() && std::ranges::count(match_names(known_.inputs, names_in(row)),
                                                        std::optional<size_t>()) == 0;
  }

  FirstRow judge_numbers(size_t row) const {
    std::vector<RowOfNumbers> numbers;
    for (const Row& each : std::span(rows_).subspan(row))
      std::ranges::transform(each.cells, std::back_inserter(numbers.emplace_back()), number_in);
    // A sample would have a number there too.
    const Cells& cells = rows_[row].cells;
    const bool has_index = cells[0].empty() && numbers.size() > 1 && numbers[1][0].has_value();
    const FirstRow verdict = judge_first_row(numbers[0], std::span(numbers).subspan(1));
    const bool counts_from_0 =
        cells.size() > 1 && cells[1] == "0" && cells.back() == std::to_string(cells.size() - 2);
    return has_index && (counts_from_0 || verdict != FirstRow::sample) ? FirstRow::header : verdict;
  }

  bool is_header(size_t index) const {
    const Row& row = rows_[index];
    if (is_words(row.cells) || row.cells[0].starts_with('#') || names_the_label(row)) return true;
    // Names that are numbers prove nothing if a sample has them too.
    const auto names_them = [&](const Row& each) { return names_the_inputs(each); };
    if (names_them(row) && std::ranges::none_of(std::span(rows_).subspan(index + 1), names_them))
      return true;
    const FirstRow verdict = judge_numbers(index);
    if (verdict != FirstRow::doubtful) return verdict == FirstRow::header;
    throw bad_input("{}, line {}: these could be the columns' names, or a sample", name_, row.line)
        .with_hint("say which, with --header yes or --header no");
  }

  // Returns the first row of the data. Above it may be titles and a header.
  size_t find_data() {
    size_t row = 0;
    // No row with a number in it is passed over: it may be a damaged sample.
    const auto is_text = [&](size_t i) {
      return i < rows_.size() && std::ranges::none_of(rows_[i].cells, is_number);
    };
    const auto is_full = [&](size_t i) { return rows_[i].cells.size() == layout_.width; };
    // A header may also name columns that are empty, such as one for the answers.
    const auto is_wide_header = [&] {
      return options_.has_header != false && rows_[row].cells.size() > layout_.width &&
             layout_.delimiter != ' ' && is_text(row) && !is_text(row + 1) &&
             !rows_[row].cells[0].starts_with('#');
    };
    const auto is_title = [&] {
      if (names_the_inputs(rows_[row]) || is_wide_header()) return false;
      if (is_full(row))
        return !names_the_label(rows_[row]) && is_text(row) && is_text(row + 1) && is_full(row + 1);
      return is_text(row) || rows_[row].cells[0].starts_with('#');
    };
    while (row < rows_.size() && is_title()) ++row;
    if (row == rows_.size() ||
        !(options_.has_header ? *options_.has_header : is_wide_header() || is_header(row)))
      return row;
    layout_.names = names_in(rows_[row]);
    if (layout_.names.size() < layout_.width && names_the_inputs(rows_[row])) {
      throw bad_input("{}, line {}: the header has {}, and the rows have {}", name_,
                      rows_[row].line, format_count(std::ssize(layout_.names), "name"),
                      format_count(static_cast<int64_t>(layout_.width), "column"))
          .with_hint("give each column a name");
    }
    layout_.names.resize(std::max(layout_.width, layout_.names.size()));
    return row + 1;
  }

  // Whichever is chosen, a later cell with the other is an error.
  char find_decimal_mark(size_t first) const {
    std::vector<size_t> columns = layout_.features;
    if (layout_.label) columns.push_back(*layout_.label);
    const Row* doubtful = nullptr;
    for (const Row& row : std::span(rows_).subspan(first)) {
      for (const size_t i : columns) {
        if (i >= row.cells.size() || cell_number(row.cells[i], '.').has_value() ==
                                         cell_number(row.cells[i], ',').has_value())
          continue;
        if (cell_number(row.cells[i], '.')) return '.';
        if (layout_.delimiter == ';' || !could_be_thousands(row.cells[i])) return ',';
        doubtful = &row;
      }
    }
    if (doubtful == nullptr) return layout_.delimiter == ';' ? ',' : '.';
    throw bad_input("{}, line {}: the commas in its numbers could mark decimals, or thousands",
                    name_, doubtful->line)
        .with_hint("save it with decimal points, and no separators of thousands");
  }

  const std::string& name_;
  const CsvOptions& options_;
  const KnownColumns& known_;
  CsvLayout layout_;
  std::vector<Row> rows_;
};

}  // namespace

CsvLayout find_layout(std::string_view text, const std::string& name, const CsvOptions& options,
                      const KnownColumns& known) {
  return Finder(text, name, options, known).run();
}

}  // namespace abreast::engine
