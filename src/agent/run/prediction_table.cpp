#include "agent/run/prediction_table.h"

#include <cstring>

#include "base/text.h"
#include "core/data/npy.h"
#include "core/report/files.h"

namespace abreast::engine {
namespace {

struct Output {
  std::string name;
  Shape shape;  // of a sample
  std::string_view values;
};

// A class's name has a prefix, so that no spreadsheet takes it for a number, a date or a formula.
std::vector<std::string> column_names(const std::vector<Output>& outputs,
                                      const ClassList& classes) {
  std::vector<std::string> names;
  const int64_t count = element_count(outputs.front().shape);
  if (outputs.size() == 1 && std::ssize(classes) == std::max<int64_t>(count, 2)) {
    // A single value is the second class's.
    for (const std::string& name : std::span(classes).last(count)) names.push_back("class_" + name);
    return names;
  }
  for (const Output& output : outputs) {
    const int64_t values = element_count(output.shape);
    for (int64_t i = 0; i < values; ++i)
      names.push_back(values == 1 ? output.name : fmt::format("{}_{}", output.name, i));
  }
  return names;
}

std::string header_of(std::vector<std::string> names, char delimiter) {
  std::ranges::transform(names, names.begin(), csv_text);
  const std::string header = fmt::format("{}\n", fmt::join(names, std::string(1, delimiter)));
  // Excel reads a file without a byte-order mark in the system's code page.
  const bool is_ascii = std::ranges::all_of(header, [](unsigned char c) { return c < 0x80; });
  return (is_ascii ? "" : "\xEF\xBB\xBF") + header;
}

}  // namespace

std::optional<char> prediction_delimiter(const Path& out) {
  const std::string ending = lowercase(out.extension().string());
  if (ending == ".csv") return ',';
  if (ending == ".tsv") return '\t';
  if (ending.empty() || ending == ".npy" || ending == ".npz") return std::nullopt;
  throw bad_input("predictions cannot be written as a {} file", ending)
      .with_hint("give --out a name that ends in .npy, .npz, .csv or .tsv");
}

void write_prediction_table(const PlanReport& planned, const SharedFile& arrays,
                            const ClassList& classes, char delimiter, int descriptor) {
  const Mapping mapping(arrays.descriptor);
  std::vector<Output> outputs;
  int64_t samples = 0;
  for (const auto& [name, place] : planned.predictions) {
    const std::string_view bytes = mapping.bytes().substr(place.begin, place.size());
    const ArraySource array = parse_npy(bytes, arrays.name);
    samples = array.samples();
    outputs.push_back({name, array.sample_shape(), bytes.substr(array.offset)});
  }

  std::string text = header_of(column_names(outputs, classes), delimiter);
  int64_t written = 0;
  const auto flush = [&] {
    write_at(descriptor, written, text, arrays.name);
    written += std::ssize(text);
    text.clear();
  };
  for (int64_t sample = 0; sample < samples; ++sample) {
    for (Output& output : outputs) {
      for (int64_t left = element_count(output.shape); left > 0; --left) {
        float value = 0;
        std::memcpy(&value, output.values.data(), sizeof value);
        output.values.remove_prefix(sizeof value);
        fmt::format_to(std::back_inserter(text), "{}{}", value, delimiter);
      }
    }
    text.back() = '\n';
    if (text.size() >= 1 << 20) flush();
  }
  flush();
}

}  // namespace abreast::engine
