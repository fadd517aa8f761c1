#pragma once

#include <functional>

#include "agent/run/preparation.h"
#include "agent/run/run_recorder.h"
#include "agent/supervisor/worker_group.h"

namespace abreast::engine {

using ChiefWork = std::function<void(const PreparedJob&, WorkerGroup&, RunRecorder&)>;

// Runs this command's part of its job. The chief, or the only task, calls `work`. Any other task
// follows the chief, and ends as that does.
void run_task(Task task, const Options& options, const Environment& environment,
              const ChiefWork& work);

}  // namespace abreast::engine
