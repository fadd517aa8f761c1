#pragma once

#include <cstdint>

#include "core/plan/profile.h"
#include "runtime/worker/worker.h"

namespace abreast::engine {

// Fills in the links of a profile that has its devices. All workers call it, and all get the same.
// Each needs memory for two messages of `message_bytes`.
void profile_links(const Worker& worker, int64_t message_bytes, Profile& profile);

}  // namespace abreast::engine
