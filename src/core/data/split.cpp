#include "core/data/split.h"

#include <cmath>
#include <set>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

// The run of each class, or nothing unless the labels are whole numbers or one-hot rows, and
// sorted.
Samples class_runs(const Series& labels, Range samples) {
  std::vector<float> row(labels.sample_size());
  std::set<float> seen;
  Samples runs;
  float current = NAN;
  for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
    labels.read(sample, row.data());
    float label = row[0];
    if (row.size() > 1) {
      if (std::ranges::count(row, 0) + 1 != std::ssize(row)) return {};
      label = static_cast<float>(std::ranges::max_element(row) - row.begin());
    }
    if (label != std::floor(label)) return {};
    if (std::exchange(current, label) != label) {
      if (!seen.insert(label).second) return {};
      runs.push_back({sample, sample});
    }
    ++runs.back().end;
  }
  // With hardly a repeat, they are more likely a rising quantity than classes.
  return 2 * std::ssize(runs) <= samples.size() ? runs : Samples();
}

}  // namespace

Split hold_out(double fraction, const SeriesSource& inputs, const SeriesSource* labels) {
  std::optional<Series> classes;
  if (labels != nullptr) classes.emplace(*labels);
  Split split;
  Range file;
  for (const ArraySource& part : inputs.parts) {
    file = {file.end, file.end + part.samples()};
    const Samples runs = classes ? class_runs(*classes, file) : Samples();
    split.is_by_class |= runs.size() > 1;
    for (const Range run : runs.empty() ? Samples{file} : runs) {
      auto kept = static_cast<int64_t>(static_cast<double>(run.size()) * (1 - fraction));
      if (run.size() < inputs.samples())
        kept = std::max<int64_t>(kept, 1);  // every class is trained on
      split.kept.push_back({run.begin, run.begin + kept});
      split.held_out.push_back({run.begin + kept, run.end});
    }
  }
  if (count_of(split.kept) > 0 && count_of(split.held_out) > 0) return split;
  throw bad_input("--validation-split {} of {} leaves none for {}", fraction,
                  format_count(inputs.samples(), "sample"),
                  count_of(split.kept) == 0 ? "training" : "validation");
}

}  // namespace abreast::engine
