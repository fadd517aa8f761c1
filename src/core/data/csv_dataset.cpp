#include "core/data/csv_dataset.h"

#include <unordered_map>

#include "base/error.h"
#include "base/limits.h"
#include "base/text.h"
#include "core/data/csv.h"
#include "core/data/input_text.h"

namespace abreast::engine {
namespace {

class FloatWriter {
 public:
  explicit FloatWriter(int descriptor) : descriptor_(descriptor) { buffer_.reserve(kBuffer); }

  int64_t bytes() const { return written_ + std::ssize(buffer_) * int64_t{sizeof(float)}; }
  void add(float value) {
    buffer_.push_back(value);
    if (buffer_.size() == kBuffer) flush();
  }
  void flush() {
    write_at(descriptor_, written_,
             {reinterpret_cast<const char*>(buffer_.data()), buffer_.size() * sizeof(float)},
             "the table's numbers to TMPDIR");
    written_ = bytes();
    buffer_.clear();
  }

 private:
  static constexpr size_t kBuffer = 1 << 16;
  int descriptor_;
  int64_t written_ = 0;
  std::vector<float> buffer_;
};

class CsvReader {
 public:
  enum class LabelsAre { unwanted, numbers, texts };

  CsvReader(const std::string& name, const CsvOptions& options, LabelsAre labels,
            KnownColumns known)
      : options_(options),
        labels_are_(labels),
        dataset_{temporary_file(), temporary_file()},
        features_(dataset_.features_file.get()),
        labels_(dataset_.labels_file.get()) {
    dataset_.columns = std::move(known);
    dataset_.features.name = name;
    dataset_.features.is_flat = true;
    if (labels == LabelsAre::unwanted) return;
    dataset_.labels.emplace().name = name;
    dataset_.labels->may_name_classes = true;
  }

  // Returns false at a label that is no number, if they were taken for numbers.
  bool read(const InputText& file, const std::string& path) {
    const std::string_view text = file.text();
    path_ = path;
    layout_ = find_layout(text, path, options_, dataset_.columns);
    adopt_layout();

    ArraySource features{
        .name = path, .descriptor = dataset_.features_file.get(), .offset = features_.bytes()};
    ArraySource labels{
        .name = path, .descriptor = dataset_.labels_file.get(), .offset = labels_.bytes()};
    int64_t rows = 0;
    for (CsvRecords records(text, layout_.delimiter); records.next();) {
      if (records.line() < layout_.first_line) continue;
      read_features(records);
      if (dataset_.labels && !read_label(records)) return false;
      ++rows;
    }
    features.shape = {rows, std::ssize(layout_.features)};
    labels.shape = {rows};
    dataset_.features.parts.push_back(features);
    if (dataset_.labels) dataset_.labels->parts.push_back(labels);
    return true;
  }

  CsvDataset finish() && {
    features_.flush();
    labels_.flush();
    return std::move(dataset_);
  }

 private:
  // The first header settles the columns for the files that follow.
  void adopt_layout() {
    if (dataset_.features.parts.empty()) dataset_.description = layout_.description;
    KnownColumns& known = dataset_.columns;
    if (layout_.names.empty()) {
      if (known.inputs.size() != layout_.features.size()) known = {};
      return;
    }
    if (!known.inputs.empty() && known.of == KnownColumns::Of::earlier_table) return;
    known = {.label = layout_.label ? layout_.names[*layout_.label] : "", .file = path_};
    for (const size_t column : layout_.features) known.inputs.push_back(layout_.names[column]);
  }

  Error bad_cell(const CsvRecords& row, size_t column) const {
    const std::string_view cell = column < row.cells().size() ? row.cells()[column] : "";
    const std::string name =
        layout_.names.empty() ? "" : fmt::format(" ({})", layout_.names[column]);
    std::string problem = cell.empty() ? "the cell is empty"
                                       : fmt::format("'{}' is not a number", cell.substr(0, 40));
    if (cell_number(cell, '.') || cell_number(cell, ','))
      problem += " with the decimal mark of the others";
    return bad_input("{}, line {}, column {}{}: {}", path_, row.line(), column + 1, name, problem)
        .with_hint(cell.empty() ? "" : "mend it, or leave its column out with --skip-columns");
  }

  void read_features(const CsvRecords& row) {
    const std::vector<std::string_view>& cells = row.cells();
    for (size_t column = layout_.width; column < cells.size(); ++column) {
      if (cells[column].empty()) continue;
      throw bad_input("{}, line {}, column {}: the other rows have only {}", path_, row.line(),
                      column + 1, format_count(static_cast<int64_t>(layout_.width), "column"));
    }
    for (const size_t column : layout_.features) {
      const std::string_view cell = column < cells.size() ? cells[column] : "";
      std::optional<float> value = cell_number(cell, layout_.decimal_mark);
      if (!value) value = cell_truth(cell);
      if (!value) throw bad_cell(row, column);
      features_.add(*value);
    }
  }

  bool read_label(const CsvRecords& row) {
    const size_t column = *layout_.label;
    if (column >= row.cells().size() || row.cells()[column].empty()) throw bad_cell(row, column);
    const std::string_view cell = row.cells()[column];
    if (labels_are_ == LabelsAre::numbers) {
      const std::optional<float> value = cell_number(cell, layout_.decimal_mark);
      if (value) labels_.add(*value);
      return value.has_value();
    }
    SeriesSource& labels = *dataset_.labels;
    const auto [entry, is_new] = numbers_.try_emplace(cell_text(cell), labels.texts.size());
    if (is_new) {
      if (labels.first_text.empty() && !cell_number(cell, layout_.decimal_mark)) {
        labels.first_text = bad_cell(row, column).what();
      }
      if (std::ssize(labels.texts) == limits::kClasses) {
        throw labels.first_text.empty() ? bad_input("{} has a label that is no number", path_)
                                        : bad_input("{}", labels.first_text);
      }
      labels.texts.push_back(entry->first);
    }
    labels_.add(static_cast<float>(entry->second));
    return true;
  }

  const CsvOptions& options_;
  LabelsAre labels_are_;
  CsvDataset dataset_;
  FloatWriter features_;
  FloatWriter labels_;
  std::unordered_map<std::string, size_t> numbers_;  // of the labels' texts
  std::string path_;
  CsvLayout layout_;
};

}  // namespace

CsvDataset read_csv_dataset(const std::vector<std::string>& paths, const std::string& name,
                            const CsvOptions& options, bool wants_labels, const KnownColumns& known,
                            const std::map<std::string, Descriptor>& converted) {
  using enum CsvReader::LabelsAre;
  for (auto labels = wants_labels ? numbers : unwanted;; labels = texts) {
    CsvReader reader(name, options, labels, known);
    const auto read = [&](const std::string& path) {
      const auto other = converted.find(path);
      return reader.read(
          other == converted.end() ? InputText(path) : InputText(other->second, path), path);
    };
    if (std::ranges::all_of(paths, read)) {
      CsvDataset dataset = std::move(reader).finish();
      dataset.features.check_parts();
      return dataset;
    }
  }
}

}  // namespace abreast::engine
