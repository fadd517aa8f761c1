#include "core/data/classes.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "base/fields.h"
#include "base/limits.h"
#include "base/text.h"
#include "core/data/columns.h"
#include "core/data/csv.h"
#include "core/data/input_text.h"

namespace abreast::engine {
namespace {

std::set<float> distinct_values(const Series& labels) {
  std::set<float> values;
  std::vector<float> row(labels.sample_size());
  for (int64_t sample = 0; sample < labels.source().samples(); ++sample) {
    labels.read(sample, row.data());
    for (const float value : row) {
      // Beyond this, float32 would take neighbours for one class.
      if (std::isnan(value) || std::abs(value) >= 0x1p24 || std::ssize(values) > limits::kClasses) {
        throw bad_input("{} has the label {} at index {}, which cannot be a class",
                        labels.source().name, value, sample);
      }
      values.insert(value);
    }
  }
  return values;
}

// False, then True, each as it is first spelled.
ClassList both_truths(const std::vector<std::string>& texts) {
  ClassList classes{"False", "True"};
  for (const std::string& text : std::views::reverse(texts))
    classes[*cell_truth(text) ? 1 : 0] = text;
  return classes;
}

ClassList classes_in_json(std::string_view text, const std::string& name) {
  const Json json = parse_json(text, name);
  const Field file(json, name);
  if (!json.is_array()) file.check_format(kClassesFormat);
  ClassList classes;
  for (const Field& entry :
       (json.is_array() ? file : file.with_keys({"format", "classes"})["classes"]).items())
    classes.push_back(entry.text());
  return classes;
}

ClassList cells_of(std::string_view line, char delimiter) {
  ClassList cells;
  for (CsvRecords records(line, delimiter); records.next();)
    std::ranges::transform(records.cells(), std::back_inserter(cells), cell_text);
  return cells;
}

ClassList classes_in_lines(std::vector<std::string> lines) {
  // A spreadsheet pads its rows with delimiters.
  for (std::string& line : lines) line.erase(line.find_last_not_of(",;\t ") + 1);
  std::erase_if(lines,
                [](const std::string& line) { return line.empty() || line.starts_with("# "); });
  if (lines.size() == 1) {
    const size_t delimiter = lines[0].find_first_of(",;\t");
    return cells_of(lines[0], delimiter == std::string::npos ? ',' : lines[0][delimiter]);
  }
  // Each line is one cell, since a name may have a comma in it.
  return cells_of(fmt::format("{}", fmt::join(lines, "\n")), '\0');
}

}  // namespace

std::string classes_text(const ClassList& classes) {
  return to_pretty({{"format", kClassesFormat}, {"classes", classes}});
}

bool holds_classes(const Path& path) {
  const Json json =
      Json::parse(decode_text(read_text(path).value_or("")), nullptr, /*allow_exceptions=*/false);
  return json.contains("format") && json.contains("classes");
}

ClassList read_classes(const Path& path, const std::string& header) {
  const InputText file(path);
  const std::string_view text = trim(file.text());
  const bool is_json = text.starts_with('{') || (text.starts_with('[') && Json::accept(text));
  ClassList classes = is_json ? classes_in_json(text, path) : classes_in_lines(file.lines());
  if (!is_json && classes.size() > 2 && folded_name(classes.front()) == folded_name(header))
    classes.erase(classes.begin());
  if (classes.empty()) throw bad_input("{} lists no classes", path.string());
  return classes;
}

bool are_truths(const std::vector<std::string>& texts) {
  return !texts.empty() && std::ranges::all_of(texts, [](const std::string& text) {
    return cell_truth(text).has_value();
  });
}

int64_t classes_to_regress_on(const SeriesSource& labels, const Shape& output, bool has_list) {
  if (!labels.may_name_classes || output.size() > 1) return 0;
  const int64_t count = std::max<int64_t>(2, element_count(output));
  if (labels.has_ordered_texts || has_list) return count;
  // A word among numbers is a mistake, and no class.
  const bool are_words = std::ranges::none_of(labels.texts, [](const std::string& text) {
    return cell_number(text, '.') || cell_number(text, ',');
  });
  if (are_truths(labels.texts)) return count == 2 ? 2 : 0;
  return are_words && std::ssize(labels.texts) == count ? count : 0;
}

ClassList infer_classes(const Series& labels, int64_t count) {
  ClassList classes = labels.source().texts;
  if (!labels.source().has_ordered_texts) std::ranges::sort(classes, comes_before);
  if (!labels.source().has_ordered_texts && count == 2 && are_truths(classes))
    classes = both_truths(labels.source().texts);
  if (classes.empty()) {
    std::set<float> values = distinct_values(labels);
    const bool are_whole =
        std::ranges::all_of(values, [](float value) { return value == std::floor(value); });
    const int64_t first = *values.rbegin() < static_cast<float>(count) ? 0 : 1;
    if (are_whole && *values.begin() >= static_cast<float>(first) &&
        *values.rbegin() <= static_cast<float>(count)) {
      for (int64_t i = 0; i < count; ++i) values.insert(static_cast<float>(first + i));
    }
    for (const float value : values) classes.push_back(fmt::format("{}", value));
  }
  if (std::ssize(classes) == count) return classes;
  throw bad_input("{} has {}, but the model tells {} classes apart: {}", labels.source().name,
                  format_count(std::ssize(classes), "different label"), count,
                  list_some(classes, 30))
      .with_hint("if some classes do not occur, list them all with --classes");
}

std::map<float, int64_t> code_labels(const Series& labels, const ClassList& classes) {
  const SeriesSource& source = labels.source();
  std::map<std::string, int64_t> by_name;
  for (const std::string& name : classes) {
    // As a number, "01" and "1.0" are "1".
    const std::optional<float> number =
        source.texts.empty() ? parse_number<float>(name) : std::nullopt;
    if (!by_name.emplace(number ? fmt::format("{}", *number) : name, by_name.size()).second) {
      throw bad_input("the class '{}' is listed twice", name);
    }
  }
  // A spreadsheet turns True into TRUE. Classes that differ only in their case are told apart.
  std::multimap<std::string, int64_t> by_folded_name;
  for (const auto& [name, number] : by_name) by_folded_name.emplace(lowercase(name), number);
  std::map<float, int64_t> codes;
  for (const float value : distinct_values(labels)) {
    const std::string name =
        source.texts.empty() ? fmt::format("{}", value) : source.texts[static_cast<size_t>(value)];
    if (by_name.contains(name)) {
      codes[value] = by_name[name];
    } else if (by_folded_name.count(lowercase(name)) == 1) {
      codes[value] = by_folded_name.find(lowercase(name))->second;
    } else {
      throw bad_input("{} has the label '{}', which is not among the classes: {}", source.name,
                      name, list_some(classes, 30));
    }
  }
  return codes;
}

}  // namespace abreast::engine
