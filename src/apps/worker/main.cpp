#include "apps/worker/work.h"
#include "runtime/worker/fork_server.h"
#include "runtime/worker/worker_process.h"

int main() {
  abreast::engine::start_fork_server();
  return abreast::engine::run_worker({abreast::engine::run_file_job});
}
