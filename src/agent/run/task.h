#pragma once

#include <functional>

#include "agent/run/preparation.h"
#include "agent/run/run_recorder.h"
#include "agent/supervisor/quorum.h"

namespace abreast::engine {

// What the chief works with, once it has gathered the other tasks.
struct Chief {
  const PreparedJob& prepared;
  WorkerGroup& group;
  Quorum& quorum;
  RunRecorder& recorder;
  bool has_result = false;  // so nothing is left for another chief to do
};

using ChiefWork = std::function<void(Chief&)>;

// Runs this command's part of its job. The chief, or the only task, calls `work`. Any other task
// follows the chief, and ends as that does. In training, a task that loses its chief may become the
// next.
void run_task(Task task, const Options& options, const Environment& environment,
              const ChiefWork& work);

}  // namespace abreast::engine
