#include "agent/run/inputs.h"

#include <glob.h>

#include "base/limits.h"
#include "base/text.h"
#include "core/data/array_file.h"
#include "core/data/classes.h"
#include "core/data/columns.h"
#include "core/data/csv_dataset.h"
#include "core/data/split.h"
#include "core/graph/names.h"

namespace abreast::engine {
namespace {

using Names = std::vector<std::string>;

// Splits "FILE.npz:key" into the file and the key, which keeps its colon.
std::pair<std::string, std::string> split_member(const std::string& text) {
  std::error_code absent;
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos || exists(Path(text), absent)) return {text, ""};
  return {text.substr(0, colon), text.substr(colon)};
}

// A file's own name always wins over any other reading of it.
bool names_a_file(const std::string& text) {
  std::error_code absent;
  return exists(Path(split_member(text).first), absent);
}

Names expand(const std::string& list) {
  Names files;
  for (const std::string& item : names_a_file(list) ? Names{list} : split(list, ',')) {
    if (names_a_file(item) || item.find_first_of("*?[") == std::string::npos) {
      files.push_back(item);
      continue;
    }
    const auto [pattern, member] = split_member(item);
    glob_t found{};
    glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
    Names matches(found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
    if (matches.empty()) throw bad_input("no file matches {}", pattern);
    std::ranges::sort(matches, comes_before);
    for (const std::string& match : matches) files.push_back(match + member);
  }
  if (std::ssize(files) <= limits::kFiles) return files;
  throw bad_input("{} is {}, and the limit is {}", list, format_count(std::ssize(files), "file"),
                  format_count(limits::kFiles));
}

// A file that describes the weights that a job begins with; empty if those are in no user's file.
Path beside_weights(const Options& options, const char* name) {
  const bool has_pretrained = !options.weights.empty() && !options.user.has_weights;
  const Path weights = has_pretrained ? options.weights : options.model;
  return weights.empty() ? Path() : Path(weights).replace_filename(name);
}

class Opener {
 public:
  Opener(Task task, const Options& options) : task_(task), options_(options) {}

  Inputs run() && {
    Files& files = inputs_.files;
    const bool is_keras = !options_.user.has_model;
    if (is_keras) files.model = open_model(options_.model);
    if (!options_.user.model_name.empty()) files.model.name = options_.user.model_name;
    if (!options_.weights.empty())
      files.pretrained = is_keras ? open_model(options_.weights) : open_tensors(options_.weights);
    if (!options_.data.csv_files.empty() || !options_.validation.csv_files.empty()) find_columns();
    if (options_.data.is_given()) files.data = open_data(options_.data);
    if (!options_.data.csv_files.empty()) inputs_.columns = columns_.inputs;
    if (options_.validation.is_given()) files.validation = open_data(options_.validation);
    if (options_.job.data.validation_split && files.data) split_data();
    if (files.data) find_classes();
    return std::move(inputs_);
  }

 private:
  ModelFile open_model(const std::string& path) {
    OpenModelFile archive = open_model_file(inputs_.paths.emplace_back(path));
    if (archive.weights.is_open()) inputs_.descriptors.push_back(std::move(archive.weights));
    return archive.source;
  }

  ModelFile open_tensors(const std::string& path) {
    return {
        .name = options_.user.has_weights ? "" : path,
        .weights =
            inputs_.descriptors.emplace_back(open_input(inputs_.paths.emplace_back(path))).get()};
  }

  SeriesSource open_series(const std::string& given, std::optional<int64_t> channel = {}) {
    SeriesSource series;
    std::tie(series.key, series.name) =
        names_a_file(given) ? std::pair(std::string(), given) : split_key(given);
    for (const std::string& name : expand(series.name)) {
      ArrayFile array = open_array(name);
      inputs_.paths.push_back(array.path);
      inputs_.descriptors.push_back(std::move(array.file));
      const Shape& shape = array.source.shape;
      if (channel && (shape.size() < 3 || *channel >= shape.back())) {
        throw bad_input("{} has no channel {}: its shape is {}", name, *channel,
                        format_shape(shape))
            .with_hint("channels are the last of three or more axes, and count from 0");
      }
      array.source.channel = channel;
      series.parts.push_back(array.source);
    }
    series.check_parts();
    return series;
  }

  // Each file is a class, under its own name.
  SeriesSource labels_by_file(const SeriesSource& x) {
    SeriesSource labels{.name = x.name, .may_name_classes = true, .has_ordered_texts = true};
    labels.first_text = "--label-by-file needs an output with a value for each class";
    const int descriptor = inputs_.descriptors.emplace_back(anonymous_file("abreast-labels")).get();
    int64_t samples = 0;
    for (const ArraySource& part : x.parts) {
      const auto [path, member] = split_member(part.name);
      std::string name = Path(path).filename();
      name.erase(std::min(name.find('.', 1), name.size()));
      if (std::ranges::all_of(x.parts, [&, &own = path](const auto& other) {
            return split_member(other.name).first == own;
          })) {
        name = member.empty() ? name : member.substr(1);
      }
      if (std::ranges::count(labels.texts, name) > 0)
        throw bad_input("--label-by-file: two files are named '{}'", name);
      const std::vector numbers(part.samples(), static_cast<uint16_t>(labels.texts.size()));
      write_at(descriptor, 2 * samples,
               {reinterpret_cast<const char*>(numbers.data()), 2 * numbers.size()}, "the labels");
      labels.texts.push_back(name);
      samples += part.samples();
    }
    labels.parts.push_back(
        {.name = x.name, .descriptor = descriptor, .type = {'u', 2}, .shape = {samples}});
    return labels;
  }

  // What a run itself wrote says nothing of a model that merely lies in its folder.
  bool is_own(const Path& path) const {
    std::error_code absent;
    return task_ == Task::train && equivalent(path, options_.out / path.filename(), absent);
  }

  // A model that was trained on a table with a header has its columns' names beside it.
  void find_columns() {
    const Path path = beside_weights(options_, kColumnsFile);
    const bool has_weights = inputs_.files.model.weights >= 0 || inputs_.files.pretrained;
    if (!has_weights || is_own(path) || !holds_columns(path)) return;
    const bool trains = task_ == Task::train || task_ == Task::plan;
    columns_ = {.inputs = read_columns(path),
                .of = trains ? KnownColumns::Of::starting_model : KnownColumns::Of::model,
                .file = path};
  }

  void open_csv(const std::string& list, DataSource& data) {
    const Names paths = expand(list);
    CsvOptions csv = options_.csv;
    std::map<std::string, Descriptor> converted;
    for (const std::string& path : paths) {
      if (!is_parquet(path)) continue;
      if (csv.has_header == false) throw bad_input("{} has names for its columns", path);
      csv.has_header = true;
      converted.emplace(path, parquet_as_csv(path, options_.python));
    }
    CsvDataset csv_files = read_csv_dataset(
        paths, list, csv, task_ != Task::predict && !csv.label.empty(), columns_, converted);
    columns_ = csv_files.columns;
    inputs_.paths.insert(inputs_.paths.end(), paths.begin(), paths.end());
    inputs_.descriptors.push_back(std::move(csv_files.features_file));
    inputs_.descriptors.push_back(std::move(csv_files.labels_file));
    inputs_.files.notes.push_back(fmt::format("{}: {}", list, csv_files.description));
    data.inputs.push_back(csv_files.features);
    if (csv_files.labels) data.labels.push_back(*csv_files.labels);
  }

  static void check_lengths(const SeriesSource& x, const SeriesSource& other) {
    const auto check = [](const auto& a, const auto& b) {
      if (a.samples() == b.samples()) return;
      throw bad_input("{} has {} samples, but {} has {}; their lengths must match", a.name,
                      a.samples(), b.name, b.samples());
    };
    check(x, other);
    // The files must also agree one by one, or they may have been paired wrongly.
    for (size_t i = 0; x.parts.size() == other.parts.size() && i < x.parts.size(); ++i)
      check(x.parts[i], other.parts[i]);
  }

  DataSource open_data(const DataOptions& given) {
    DataSource data;
    if (!given.csv_files.empty()) open_csv(given.csv_files, data);
    for (const std::string& x : given.x) data.inputs.push_back(open_series(x, options_.channel));
    for (const std::string& y : given.y) {
      data.labels.push_back(open_series(y));
      data.labels.back().may_name_classes = !options_.classes.empty();
    }
    for (const std::string& weights : given.sample_weights)
      data.weights.push_back(open_series(weights));
    const SeriesSource& first = data.inputs.front();
    if (options_.labels_by_file) data.labels.push_back(labels_by_file(first));
    for (const auto* list : {&data.inputs, &data.labels, &data.weights}) {
      for (const SeriesSource& other : *list) check_lengths(first, other);
    }
    data.samples = {{0, first.samples()}};
    return data;
  }

  void split_data() {
    Files& files = inputs_.files;
    const std::vector<SeriesSource>& labels = files.data->labels;
    const Split split = hold_out(*options_.job.data.validation_split, files.data->inputs.front(),
                                 labels.size() == 1 ? labels.data() : nullptr);
    files.validation = files.data;
    files.data->samples = split.kept;
    files.validation->samples = split.held_out;
    if (split.is_by_class)
      files.notes.emplace_back(
          "the samples are sorted by class, so the end of each class is held out");
  }

  // A model that was trained on named classes has their list beside it.
  void find_classes() {
    Files& files = inputs_.files;
    const auto& labels = files.data->labels;
    if (labels.size() > 1 && !options_.classes.empty())
      throw bad_input("--classes needs a model with one output");
    if (labels.empty() || !labels.front().may_name_classes) return;
    const bool is_list = !options_.classes.empty() && !names_a_file(options_.classes) &&
                         options_.classes.find(',') != std::string::npos;
    const Path path = options_.classes.empty() ? Path(options_.model).replace_filename(kClassesFile)
                                               : Path(options_.classes);
    if (is_list) {
      files.classes = split(options_.classes, ',');
    } else if (!options_.classes.empty() ||
               (!options_.model.empty() && holds_classes(path) && !is_own(path))) {
      files.classes = read_classes(path, options_.csv.label);
      files.notes.push_back("the class list is " + path.string());
    }
  }

  Task task_;
  const Options& options_;
  Inputs inputs_;
  KnownColumns columns_;  // that the next table must have
};

}  // namespace

Inputs open_inputs(Task task, const Options& options) {
  return Opener(task, options).run();
}

Names saved_classes(const Options& options) {
  const Path path = beside_weights(options, kClassesFile);
  return holds_classes(path) ? read_classes(path) : Names();
}

}  // namespace abreast::engine
