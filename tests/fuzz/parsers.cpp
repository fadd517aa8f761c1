// libFuzzer targets for the parsers. $FUZZ_TARGET picks one; see tools/fuzz.sh. Any input may be
// refused with an Error of bad input. All else is a finding.

#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "agent/cluster/launchers.h"
#include "apps/cli/arguments.h"
#include "apps/doctor/output.h"
#include "base/text.h"
#include "core/checkpoint/manifest.h"
#include "core/checkpoint/safetensors.h"
#include "core/data/array_file.h"
#include "core/data/classes.h"
#include "core/data/csv_dataset.h"
#include "core/graph/names.h"
#include "core/plan/plan_file.h"
#include "core/plan/profile_file.h"
#include "core/report/page.h"
#include "core/report/reading.h"
#include "frontends/keras/architecture.h"
#include "frontends/keras/archive.h"
#include "frontends/keras/compilation.h"
#include "frontends/keras/config.h"
#include "frontends/keras/dialects.h"
#include "train/loss/objective.h"
#include "train/optim/optimizer.h"

namespace abreast::engine {
namespace {

Descriptor file_of(std::string_view bytes) {
  Descriptor file = anonymous_file("input");
  write_at(file.get(), 0, bytes, "the input");
  return file;
}

void read_last_sample(const Series& series) {
  std::vector<float> values(series.sample_size());
  series.read(series.source().samples() - 1, values.data());
}

void array(std::string_view bytes) {
  const ArrayFile opened = open_array(descriptor_path(file_of(bytes).get()));
  read_last_sample(Series({.parts = {opened.source}}));
}

void table(std::string_view bytes) {
  const CsvDataset sheets =
      read_csv_dataset({descriptor_path(file_of(bytes).get())}, "table", {.label = "first"}, true);
  read_last_sample(Series(sheets.features));
  const Series labels(*sheets.labels);
  code_labels(labels, infer_classes(labels, 2));
}

// The callers of these turn the JSON library's own errors into refusals.
void keras_dialects(std::string_view bytes) try {
  const Json model = keras::upgrade_model(parse_json(bytes, "model"), /*is_from_keras_2=*/true);
  keras::has_old_hard_sigmoid(model);
  keras::downgrade_model(model);
} catch (const Json::exception& error) {
  throw bad_input("{}", error.what());
}

// All that a worker makes of a model's description before it reads a weight.
void graph(std::string_view bytes) try {
  if (bytes.empty()) return;  // which stands for a bare HDF5 file
  const keras::Archive archive({.name = "model", .config = std::string(bytes), .version = "3.0.0"});
  keras::StoredArchitecture model = keras::read_architecture(*archive.config, {.name = "model"});
  const keras::Compilation compilation(archive, model.outputs, {}, nullptr);
  const Objective objective(model.graph, compilation.heads(), model.penalties);
  compilation.optimizer_spec();
} catch (const Json::exception& error) {
  throw bad_input("{}", error.what());
}

void config(std::string_view bytes) {
  const Descriptor file = file_of(bytes);
  parse_arguments(
      std::vector<std::string>{"train", "model", "--config", descriptor_path(file.get())});
}

void pasted(std::string_view bytes) {
  const Descriptor file = file_of(bytes);
  doctor::Diagnosis diagnosis;
  diagnosis.originals = doctor::examine_files({descriptor_path(file.get())}, diagnosis.findings);
  diagnosis_json(diagnosis);
  diagnosis_patch(diagnosis);
}

// Lines of NAME=value.
void launchers(std::string_view bytes) {
  Variables variables;
  for (const std::string& line : split(bytes, '\n')) variables.insert(split_key(line));
  read_cluster({}, variables);
}

void profile(std::string_view bytes) {
  Graph model;
  const ValueId input = model.add_input({1});
  for (const char* name : {"g0", "g1", "norm", "drop", "head", "head:2"}) {  // those of the fixture
    model.add_node({.layers = {name}, .inputs = {input}}, {{1}});
  }
  read_profile_rewrites(bytes, "profile");
  read_profile(bytes, "profile", model);
}

void run(std::string_view bytes) try {
  static const std::function<void(std::string_view)> target =
      std::map<std::string, std::function<void(std::string_view)>>{
          {"array", array},
          {"table", table},
          {"launchers", launchers},
          {"profile", profile},
          {"keras", keras_dialects},
          {"graph", graph},
          {"config", config},
          {"doctor", pasted},
          {"report", [](std::string_view text) { report_html(read_report(text, "report")); }},
          {"manifest", [](std::string_view text) { read_manifest(std::string(text), "manifest"); }},
          {"plan", [](std::string_view text) { read_plan(std::string(text), "plan"); }},
          {"safetensors",
           [](std::string_view text) { TensorFile::open(file_of(text).get(), "state"); }},
      }
          .at(std::getenv("FUZZ_TARGET"));
  target(bytes);
} catch (const Error& error) {
  if (error.failure() != Failure::input) throw;
}

}  // namespace
}  // namespace abreast::engine

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  abreast::engine::run({bytes, size});
  return 0;
}
