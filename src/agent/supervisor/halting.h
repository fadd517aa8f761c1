#pragma once

#include <list>

#include "agent/supervisor/checkpoint.h"
#include "agent/supervisor/local_worker.h"
#include "agent/supervisor/protocol.h"
#include "base/clock.h"

namespace abreast::engine {

struct HaltResult {
  CheckpointPtr rescued;
  std::string problem;          // why a worker's offer came to nothing
  std::vector<int> unkillable;  // workers that would not die
};

// Ends an attempt for the workers of one task. It aborts their collectives, has one of them save
// the last step's state, and then leaves each worker idle or dead. It needs no other task, so it
// works when the chief has been lost too.
class Halting {
 public:
  struct Settings {
    Halt halt;
    Manifest start;  // of the attempt
    bool has_callbacks = false;
    Host host;
    Seconds death_deadline{0};
  };

  Halting(std::list<LocalWorker>& workers, Settings settings, Seconds now);

  // Returns the result once it is done. Then only idle workers are left in the list.
  std::optional<HaltResult> update(Seconds now);

 private:
  enum class Stage { rescuing, releasing, burying };

  void take(LocalWorker& worker, WorkerMessage message);
  bool any(LocalWorker::State state) const;
  // Each returns whether its stage is over.
  bool rescue(Seconds now);
  bool release(Seconds now);
  bool bury(Seconds now);
  void begin_saving(LocalWorker& worker, Seconds now);

  std::list<LocalWorker>& workers_;
  Settings settings_;
  Stage stage_ = Stage::rescuing;
  Seconds deadline_;
  std::optional<Seconds> first_offer_;
  std::shared_ptr<Checkpoint> draft_;
  int64_t saver_progress_ = 0;
  HaltResult result_;
};

}  // namespace abreast::engine
