// The real worker, with stand-in devices for GPUs, and faults on demand. A copy of `abreast` beside
// it starts this one.

#include "support/faults.h"
#include "support/stand_in.h"
#include "worker/worker_process.h"

int main() {
  abreast::testing::arm_faults();
  return abreast::run_worker({*abreast::testing::make_stand_in_accelerator(),
                              abreast::testing::work_with_faults,
                              abreast::testing::connect_with_faults});
}
