#include "api/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "base/atomic_file.h"
#include "base/error.h"
#include "data/classes.h"
#include "report/files.h"

namespace abreast {
namespace {

constexpr std::array kModels{"model.keras", "model.h5", "model.safetensors"};  // by format
constexpr const char* kReport = "report.json";
constexpr const char* kHistory = "history.csv";
constexpr const char* kClasses = "classes.json";
constexpr const char* kPlan = "plan.json";
constexpr const char* kProfile = "profile.json";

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
  return {path_ / model_name_, path_ / kReport, path_ / kHistory, path_ / kPlan, path_ / kProfile};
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

void write_records(const Path& folder, const RunRecords& records) {
  for (const auto& [name, text] : records) {
    if (text.empty()) {  // an earlier run's class list would be taken for this one's
      if (holds_classes(folder / name)) unlink((folder / name).c_str());
    } else if (read_text(folder / name) != text) {
      write_file(folder / name, text);
    }
  }
}

}  // namespace abreast
