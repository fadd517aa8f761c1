#include "apps/worker/work.h"
#include "runtime/worker/worker_process.h"

int main() {
  return abreast::engine::run_worker({abreast::engine::run_file_job});
}
