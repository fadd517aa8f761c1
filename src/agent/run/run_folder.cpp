#include "agent/run/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>

#include "agent/run/run_files.h"
#include "base/error.h"
#include "core/data/classes.h"
#include "core/data/columns.h"
#include "core/report/files.h"
#include "core/report/page.h"
#include "core/report/reading.h"
#include "core/report/tools.h"

namespace abreast::engine {

using namespace run_files;

namespace {

bool is_locked(const Path& folder) {
  const Descriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return flock(lock.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

}  // namespace

RunFolder::RunFolder(Path path, SaveFormat format)
    : path_(std::move(path)), model_name_(kModels.at(static_cast<size_t>(format))) {
  std::error_code problem;
  created_ = create_directories(path_, problem);
  if (!problem) lock_ = Descriptor(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_.is_open()) {
    throw bad_input("cannot use {} as a folder: {}", path_.string(),
                    problem ? problem.message() : errno_text());
  }
  // Any other failure means a file system without locks, which is no reason not to train.
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw bad_input("another job is running in {}", path_.string())
        .with_hint("choose another --out");
  }
}

RunFolder::~RunFolder() {
  if (created_) rmdir(path_.c_str());
}

std::vector<Path> RunFolder::files(bool with_trace) const {
  std::vector<Path> files{model(),       path_ / kReport, path_ / kHistory,
                          path_ / kPage, progress(),      path_ / kPlan,
                          profile(),     checkpoints(),   (path_ / kEvents).parent_path()};
  if (with_trace) files.push_back(path_ / kTrace);
  return files;
}

std::vector<Path> RunFolder::other_models() const {
  std::vector<Path> models;
  for (const char* name : kModels) {
    if (path_ / name != model() && exists(path_ / name)) models.push_back(path_ / name);
  }
  return models;
}

Path RunFolder::profile() const {
  return path_ / kProfile;
}

Path RunFolder::checkpoints() const {
  return path_ / kCheckpoints;
}

Path RunFolder::progress() const {
  return path_ / kProgress;
}

bool RunFolder::has_finished(int64_t steps) const {
  const Json report =
      Json::parse(read_text(path_ / kReport).value_or(""), nullptr, /*allow_exceptions=*/false);
  return exists(model()) && report.is_object() && report.value("status", Json()) == "finished" &&
         report.value("steps", Json()) == steps;
}

RunRecords run_records(const RunReport& report, const PlanReport& planned) {
  RunRecords records{
      {kPlan, planned.plan_json}, {kHistory, history_csv(report)}, {kReport, report_json(report)}};
  if (!planned.profile_json.empty())
    records.emplace(records.begin(), kProfile, planned.profile_json);
  return records;
}

RunRecords model_records(const PlanReport& planned, const std::vector<std::string>& columns) {
  return {{kClassesFile, planned.classes_json},
          {kColumnsFile, columns.empty() ? "" : columns_text(columns)}};
}

void publish_model(AtomicFile& model, const Path& path, const RunRecords& records) {
  // All the new files are written before any old one is replaced, in case the disk fills.
  std::list<AtomicFile> changed;
  std::vector<Path> stale;
  for (const auto& [name, text] : records) {
    const Path file = Path(path).replace_filename(name);
    if (is_foreign(file) || read_text(file).value_or("") == text) continue;
    stale.push_back(file);
    if (!text.empty()) write_at(changed.emplace_back(file).descriptor(), 0, text, file.string());
  }
  if (!stale.empty()) {
    if (fsync(model.descriptor()) != 0)
      throw bad_input("cannot write {}: {}", path.string(), errno_text());
    remove(path);
    sync_folder(path.parent_path());
  }
  for (const Path& file : stale) remove(file);
  for (AtomicFile& file : changed) file.commit();
  model.commit();
}

RunRecords report_views(const RunReport& report, bool with_trace) {
  RunRecords views{{kEvents, tensorboard_events(report)}, {kPage, report_html(report)}};
  if (with_trace) views.emplace_back(kTrace, trace_json(report));
  return views;
}

void write_events(const Path& folder, const std::string& events) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const Path path = folder / kEvents;
  const std::string written = read_text(path).value_or("");
  if (written.starts_with(events)) return;
  if (written.empty() || !events.starts_with(written)) {
    create_directory(path.parent_path());
    write_file(path, events);
    return;
  }
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  write_at(file.get(), std::ssize(written), events.substr(written.size()), path.string());
}

RunReport read_run(const Path& folder) {
  if (std::error_code absent; !is_directory(folder, absent))
    throw bad_input("{} is no folder", folder.string())
        .with_hint("give the --out of a training run");
  if (const std::optional<std::string> text = read_text(folder / kProgress);
      text && !is_foreign(folder / kProgress)) {
    RunReport report = read_report(*text, folder / kProgress);
    if (is_locked(folder)) return report;
    report.status = "failed";
    report.events.push_back(
        {"error", "", report.steps, "the run was killed, or its host went down"});
    return report;
  }
  if (!exists(folder / kReport))
    throw bad_input("{} holds no run that has begun to train", folder.string());
  return read_report(Mapping(open_input(folder / kReport).get()).bytes(), folder / kReport);
}

Path write_page(const Path& folder, const RunReport& report) {
  refuse_foreign({folder / kPage});
  write_file(folder / kPage, report_html(report));
  return folder / kPage;
}

void write_records(const Path& folder, const RunRecords& records) {
  for (const auto& [name, text] : records) {
    if (text.empty() || is_foreign(folder / name)) continue;
    if (name == kEvents) {
      write_events(folder, text);
    } else if (read_text(folder / name) != text) {
      write_file(folder / name, text);
    }
  }
}

}  // namespace abreast::engine
