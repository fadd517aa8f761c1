#pragma once

#include <string>

#include "worker/worker.h"

// Gives all workers of the plan what the lead has. They all make these calls.
namespace abreast {

std::string broadcast_bytes(const Worker& worker, std::string bytes);

// `source` matters in the lead alone. A worker whose `copy` is -1 keeps nothing.
void broadcast_file(const Worker& worker, int source, int copy);

}  // namespace abreast
