// The real worker, with faults on demand. A copy of `abreast` beside it starts this one.

#include "runtime/worker/fork_server.h"
#include "runtime/worker/worker_process.h"
#include "support/faults.h"

int main() {
  abreast::engine::start_fork_server();
  abreast::engine::testing::arm_faults();
  return abreast::engine::run_worker(
      {abreast::engine::testing::work_with_faults, abreast::engine::testing::connect_with_faults});
}
