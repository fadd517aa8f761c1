#pragma once

// What a task that is not the chief does with its own --out, which may or may not be the chief's.

#include "agent/run/preparation.h"
#include "agent/supervisor/worker_group.h"

namespace abreast::engine {

// The newest checkpoint there, or null. It may be of another run, and its file is not checked.
CheckpointPtr newest_in_own_folder(const PreparedJob& prepared);

// For a task that must end without a chief. It saves the state that the agent holds, so that a
// rerun finds it, unless the folder is in use or holds anything newer or of another run.
void keep_in_own_folder(const PreparedJob& prepared, WorkerGroup& group);

}  // namespace abreast::engine
