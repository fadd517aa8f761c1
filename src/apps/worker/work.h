#pragma once

#include "runtime/worker/worker.h"

namespace abreast::engine {

// What `abreast-worker` does, for a job that has none of the user's code.
void run_file_job(const Job& job, Worker& worker);

}  // namespace abreast::engine
