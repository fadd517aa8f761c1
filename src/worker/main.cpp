#include "worker/model_job.h"
#include "worker/worker_process.h"

int main() {
  return abreast::run_worker({*abreast::make_cuda(), abreast::run_job});
}
