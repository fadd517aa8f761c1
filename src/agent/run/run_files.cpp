#include "agent/run/run_files.h"

#include <algorithm>
#include <fstream>

#include "agent/run/checkpoint_folder.h"
#include "base/error.h"
#include "core/data/classes.h"
#include "core/data/columns.h"

namespace abreast::engine::run_files {
namespace {

// The first bytes are enough to know a file by, however long a run's history has made it.
std::string start_of(const Path& path) {
  if (std::error_code absent; !is_regular_file(path, absent)) return "";
  std::string start(1 << 18, '\0');
  std::ifstream file(path, std::ios::binary);
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  return start;
}

bool has_keys(std::string_view json, std::initializer_list<std::string_view> keys) {
  return std::ranges::all_of(keys, [&](std::string_view key) {
    return json.find(fmt::format("\"{}\":", key)) != std::string_view::npos;
  });
}

bool is_report(const Path& path) {
  return has_keys(start_of(path), {"format", "status", "batch_size", "transport"});
}

bool is_plan(const Path& path) {
  const std::string start = start_of(path);
  // `abreast plan --json` adds the last, and only a user saves that.
  return has_keys(start, {"format", "shard_optimizer", "bucket_bytes"}) &&
         !has_keys(start, {"predicted"});
}

// Keras' CSVLogger has the same first column, but counts from 0 and ends its lines with CRLF.
bool is_history(std::string_view start) {
  return (start.starts_with("epoch,") || start.starts_with("epoch\n")) &&
         start.find("\r\n") == std::string_view::npos &&
         start.find("\n0,") == std::string_view::npos;
}

bool is_ours(const Path& path) {
  const std::string name = path.filename();
  const Path folder = path.parent_path();
  if (name == kReport || name == kProgress) return is_report(path);
  if (name == kPlan) return is_plan(path);
  if (name == kCheckpoints)
    return is_directory(path) && (CheckpointFolder(path).is_empty() || holds_run(folder));
  if (name == Path(kEvents).parent_path()) return is_directory(path);
  if (name == Path(kEvents).filename()) return true;
  if (name == kClassesFile) return holds_classes(path) && holds_run(folder);
  if (name == kColumnsFile) return holds_columns(path) && holds_run(folder);

  const std::string start = start_of(path);
  if (name == kPage) return start.find("<title>Abreast: run report</title>") != std::string::npos;
  if (name == kProfile)  // a note is a user's addition
    return has_keys(start, {"format", "rewrites", "all_cores"}) && !has_keys(start, {"note"});
  if (name == kHistory) return is_history(start) && holds_run(folder);
  if (name == kTrace) return start.starts_with(R"({"traceEvents":[)") && holds_run(folder);
  return holds_run(folder);
}

}  // namespace

bool holds_run(const Path& folder) {
  // The last is what a run leaves that is stopped just before its first report.
  return is_report(folder / kReport) || is_report(folder / kProgress) ||
         CheckpointFolder(folder / kCheckpoints).has_manifest() ||
         (is_plan(folder / kPlan) && is_history(start_of(folder / kHistory)));
}

bool is_foreign(const Path& path) {
  std::error_code absent;
  return exists(symlink_status(path, absent)) && !is_ours(path);
}

void refuse_foreign(const std::vector<Path>& paths) {
  std::vector<std::string> foreign;
  for (const Path& path : paths) {
    if (is_foreign(path)) foreign.push_back(path);
  }
  if (foreign.empty()) return;
  const bool is_one = foreign.size() == 1;
  throw bad_input("{} {} not from a run of Abreast's, and would be replaced",
                  fmt::join(foreign, ", "), is_one ? "is" : "are")
      .with_hint(fmt::format("move {} away, or choose another folder", is_one ? "it" : "them"));
}

}  // namespace abreast::engine::run_files
