#include "runtime/worker/worker.h"

#include <ATen/Parallel.h>
#include <sched.h>

#include <numeric>

namespace abreast::engine {

Group Worker::everyone() const {
  Group group(count);
  std::iota(group.begin(), group.end(), 0);
  return group;
}

void use_cores(const std::vector<int>& cores) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) CPU_SET(core, &set);
  check_system(sched_setaffinity(0, sizeof set, &set), "sched_setaffinity");
  at::set_num_threads(static_cast<int>(cores.size()));
}

}  // namespace abreast::engine
