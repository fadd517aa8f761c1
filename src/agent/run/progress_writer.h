#pragma once

#include <optional>

#include "agent/run/run_folder.h"
#include "agent/run/run_recorder.h"
#include "agent/supervisor/worker_group.h"
#include "base/background_task.h"

namespace abreast::engine {

// Keeps a run's progress in its folder, for `abreast report` and TensorBoard, for as long as it
// lives. A disk that is slow or full only makes it late.
class ProgressWriter {
 public:
  ProgressWriter(const RunFolder& folder, WorkerGroup& group, const RunRecorder& recorder)
      : folder_(folder), group_(group), recorder_(recorder) {}
  ProgressWriter(const ProgressWriter&) = delete;
  ProgressWriter& operator=(const ProgressWriter&) = delete;
  ~ProgressWriter();

  void update();

 private:
  const RunFolder& folder_;
  WorkerGroup& group_;
  const RunRecorder& recorder_;
  std::optional<Seconds> next_;
  std::optional<BackgroundTask> writing_;
};

}  // namespace abreast::engine
