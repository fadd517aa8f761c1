#include "agent/run/out_check.h"

#include "agent/run/run_files.h"
#include "core/data/classes.h"
#include "core/data/columns.h"

namespace abreast::engine {
namespace {

// The model's records that the run may write, or that would be taken for its model's.
std::vector<Path> records_at_stake(const Path& folder, const PreparedJob& prepared) {
  const Files& files = prepared.node.worker_spec.files;
  const Path classes = folder / kClassesFile;
  const Path columns = folder / kColumnsFile;
  std::vector<Path> records;
  if (holds_classes(classes)) {
    if (read_classes(classes) != files.classes) records.push_back(classes);
  } else if (files.data &&
             std::ranges::any_of(files.data->labels, &SeriesSource::may_name_classes)) {
    records.push_back(classes);
  }
  if (holds_columns(columns) ? read_columns(columns) != prepared.columns
                             : !prepared.columns.empty())
    records.push_back(columns);
  return records;
}

}  // namespace

void check_out(const RunFolder& folder, const PreparedJob& prepared) {
  const std::vector<Path> records = records_at_stake(folder.path(), prepared);
  std::vector<Path> files = folder.files(prepared.job().training.traces);
  files.insert(files.end(), records.begin(), records.end());
  for (const Path& file : files) prepared.refuse_to_replace_input(file);
  run_files::refuse_foreign(files);

  if (records.empty() || !prepared.job().recovery.overwrite || !run_files::holds_run(folder.path()))
    return;
  for (const Path& model : folder.other_models()) {
    if (std::error_code absent; equivalent(model, prepared.options.model, absent)) continue;
    throw bad_input("{} would be left beside the {} of the new {}", model.string(),
                    records.front().filename().string(), folder.model().filename().string())
        .with_hint("move it away or delete it, or choose another --out");
  }
}

}  // namespace abreast::engine
