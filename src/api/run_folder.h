#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "worker/messages.h"

namespace abreast {

// The small files of a run, by name, in the order in which to write them.
using RunRecords = std::vector<std::pair<std::string, std::string>>;
RunRecords run_records(const RunReport& report, const Planned& planned);
// What else is written as a run ends: the page, and the files for other tools.
RunRecords report_views(const RunReport& report, bool with_trace);
void write_records(const Path& folder, const RunRecords& records);

// Any thread may call this. A TensorBoard that has the file open sees what is added.
void write_events(const Path& folder, const std::string& events);

// The run in a folder, as far as it has got.
RunReport read_run(const Path& folder);
// Returns the page's path.
Path write_page(const Path& folder, const RunReport& report);

// The folder that a training run writes to, locked against other jobs while this object lives.
class RunFolder {
 public:
  explicit RunFolder(Path path, keras::SaveFormat format = keras::SaveFormat::keras);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  // A folder that it made, and that stayed empty, is removed again.
  ~RunFolder();

  const Path& path() const { return path_; }
  Path model() const { return files().front(); }
  Path profile() const { return files().back(); }
  Path progress() const;
  Path checkpoints() const { return path_ / "checkpoints"; }
  // All that a run may write, but for its checkpoints.
  std::vector<Path> files() const;
  // Whether it holds the model and the report of a run that finished after this many steps.
  bool has_finished(int64_t steps) const;

 private:
  Path path_;
  const char* model_name_;
  bool created_ = false;
  Descriptor lock_;
};

}  // namespace abreast
