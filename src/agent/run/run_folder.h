#pragma once

#include <string>
#include <vector>

#include "base/atomic_file.h"
#include "core/job/messages.h"

namespace abreast::engine {

// The small files of a run, by name, in the order in which to write them.
using RunRecords = std::vector<std::pair<std::string, std::string>>;
RunRecords run_records(const RunReport& report, const PlanReport& planned);
// What else is written as a run ends: the page, and the files for other tools.
RunRecords report_views(const RunReport& report, bool with_trace);
// A user's own file of one of those names stays as it is.
void write_records(const Path& folder, const RunRecords& records);

// What describes a trained model: its classes and its columns. Those that it lacks are empty.
RunRecords model_records(const PlanReport& planned, const std::vector<std::string>& columns);
// Publishes a complete model and its records under their final names. Wherever this is interrupted,
// no model lies beside the records of another.
void publish_model(AtomicFile& model, const Path& path, const RunRecords& records);

// Any thread may call this. A TensorBoard that has the file open sees what is added.
void write_events(const Path& folder, const std::string& events);

// The run in a folder, as far as it has got.
RunReport read_run(const Path& folder);
// Returns the page's path. Throws if a user's own file has it.
Path write_page(const Path& folder, const RunReport& report);

// The folder that a training run writes to, locked against other jobs while this object lives.
class RunFolder {
 public:
  explicit RunFolder(Path path, SaveFormat format = SaveFormat::keras);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  // A folder that it made, and that stayed empty, is removed again.
  ~RunFolder();

  const Path& path() const { return path_; }
  Path model() const { return path_ / model_name_; }
  Path profile() const;
  Path progress() const;
  Path checkpoints() const;
  // What a training run writes, apart from the model's records.
  std::vector<Path> files(bool with_trace) const;
  // Trained models in the other formats.
  std::vector<Path> other_models() const;
  // Whether it holds the model and the report of a run that finished after this many steps.
  bool has_finished(int64_t steps) const;

 private:
  Path path_;
  const char* model_name_;
  bool created_ = false;
  Descriptor lock_;
};

}  // namespace abreast::engine
