#pragma once

#include <string>

#include "runtime/worker/worker.h"

// Gives all workers of the plan what the leader has. They all make these calls.
namespace abreast::engine {

std::string broadcast_bytes(const Worker& worker, std::string bytes);

// `source` matters in the leader alone. A worker whose `copy` is -1 keeps nothing.
void broadcast_file(const Worker& worker, int source, int copy);

}  // namespace abreast::engine
