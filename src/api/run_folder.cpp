#include "api/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/atomic_file.h"
#include "base/error.h"
#include "data/classes.h"
#include "report/files.h"
#include "report/page.h"
#include "report/reading.h"
#include "report/tools.h"

namespace abreast {
namespace {

constexpr std::array kModels{"model.keras", "model.h5", "model.safetensors"};  // by format
constexpr const char* kReport = "report.json";
constexpr const char* kHistory = "history.csv";
constexpr const char* kClasses = "classes.json";
constexpr const char* kPage = "report.html";
constexpr const char* kProgress = "progress.json";
constexpr const char* kTrace = "trace.json";
constexpr const char* kEvents = "tensorboard/events.out.tfevents.abreast";
constexpr const char* kPlan = "plan.json";
constexpr const char* kProfile = "profile.json";

bool is_locked(const Path& folder) {
  const Descriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return flock(lock.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

}  // namespace

RunFolder::RunFolder(Path path, keras::SaveFormat format)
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

std::vector<Path> RunFolder::files() const {
  return {path_ / model_name_, path_ / kReport, path_ / kHistory, path_ / kPage,
          path_ / kTrace,      progress(),      path_ / kPlan,    path_ / kProfile};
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

RunRecords run_records(const RunReport& report, const Planned& planned) {
  RunRecords records{
      {kPlan, planned.plan_json}, {kHistory, history_csv(report)}, {kReport, report_json(report)}};
  if (!planned.profile_json.empty())
    records.emplace(records.begin(), kProfile, planned.profile_json);
  records.emplace(records.begin(), kClasses, planned.classes_json);
  return records;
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
  if (const std::optional<std::string> text = read_text(folder / kProgress)) {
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
  write_file(folder / kPage, report_html(report));
  return folder / kPage;
}

void write_records(const Path& folder, const RunRecords& records) {
  for (const auto& [name, text] : records) {
    if (text.empty()) {  // an earlier run's class list would be taken for this one's
      if (holds_classes(folder / name)) unlink((folder / name).c_str());
    } else if (name == kEvents) {
      write_events(folder, text);
    } else if (read_text(folder / name) != text) {
      write_file(folder / name, text);
    }
  }
}

}  // namespace abreast
