#pragma once

#include <cstdint>
#include <vector>

#include "core/plan/profile.h"
#include "runtime/profiler/hardware.h"
#include "runtime/profiler/node_profiler.h"
#include "runtime/worker/worker.h"

namespace abreast::engine {

// The devices and their memory, with nothing measured.
Profile bare_profile(const Hardware& hardware);

// Measures every device and link. All workers call it, and all get the same. They measure at once,
// so that the figures hold for devices that share a core, a cache or a bus.
Profile measure_profile(const Workload& workload, const Hardware& hardware, const Worker& worker);

// Enough to see how costs grow, and the sizes that the likeliest plans would use.
std::vector<int64_t> sizes_to_profile(int64_t batch_size, int devices);

}  // namespace abreast::engine
