#pragma once

#include <array>
#include <vector>

#include "base/file.h"

// The names of a run's files, and how to tell them from a user's own files of those names.
namespace abreast::engine::run_files {

// By SaveFormat.
inline constexpr std::array kModels{"model.keras", "model.h5", "model.safetensors"};
inline constexpr const char* kCheckpoints = "checkpoints";
inline constexpr const char* kEvents = "tensorboard/events.out.tfevents.abreast";
inline constexpr const char* kHistory = "history.csv";
inline constexpr const char* kPage = "report.html";
inline constexpr const char* kPlan = "plan.json";
inline constexpr const char* kProfile = "profile.json";
inline constexpr const char* kProgress = "progress.json";
inline constexpr const char* kReport = "report.json";
inline constexpr const char* kTrace = "trace.json";

// Whether Abreast has trained in this folder.
bool holds_run(const Path& folder);

// Whether there is something at this path that Abreast did not write, and so may neither replace
// nor delete. A file that others could have written alike, such as a model, is Abreast's only in a
// folder that holds a run.
bool is_foreign(const Path& path);

// Throws if any is foreign.
void refuse_foreign(const std::vector<Path>& paths);

}  // namespace abreast::engine::run_files
