#pragma once

#include <functional>

#include "agent/supervisor/fault.h"
#include "agent/supervisor/worker_group.h"

namespace abreast::engine {

// The owner of an attempt, which handles the workers' messages.
class AttemptDelegate {
 public:
  AttemptDelegate() = default;
  AttemptDelegate(const AttemptDelegate&) = delete;
  AttemptDelegate& operator=(const AttemptDelegate&) = delete;
  virtual ~AttemptDelegate() = default;

  // Just before the workers first touch a link.
  virtual void before_link_test() = 0;
  virtual void take(int worker, WorkerMessage message) = 0;

  struct Status {
    bool gives_up = false;  // the attempt is to end now
    bool is_busy = false;   // it is not over even if the workers have finished
    int64_t progress = 0;   // of work that the workers may be waiting for
    int descriptor = -1;    // to wake for
  };
  // Called several times a second, but not during the link test, which always runs to its end.
  virtual Status update() = 0;
};

// Starts a job's workers, watches them, and returns when all have finished. If one fails, dies or
// hangs, it throws the Fault that was the cause. The caller then halts the workers.
void run_attempt(WorkerGroup& group, const Job& job, const std::vector<std::string>& environment,
                 AttemptDelegate& client,
                 const CheckpointPtr& from = std::make_shared<Checkpoint>());

}  // namespace abreast::engine
