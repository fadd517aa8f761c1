#include "apps/worker/work.h"

#include "frontends/keras/frontend.h"
#include "runtime/worker/link_test.h"

namespace abreast::engine {

void run_file_job(const Job& job, Worker& worker) {
  if (job.task == Task::test_links) {
    sweep_links(job, worker);
  } else {
    run_job(job, worker, keras::front_end());
  }
}

}  // namespace abreast::engine
