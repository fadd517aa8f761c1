#pragma once

#include <deque>

#include "runtime/comm/claims.h"
#include "runtime/executor/stage_run.h"

namespace abreast::engine {

// The training steps of replicas that take rows from each other, so that they finish together
// however fast each core is in that step. Around each border between two shares lie pieces that
// belong to neither. A replica runs the rows that are surely its own, and then takes pieces from
// its ends of those zones until none are left. So its rows stay one run, and go on as one through
// the nodes that need the whole batch.
class WorkStealing {
 public:
  WorkStealing(const Plan& plan, const StageContext& stage, Claims& claims);

  // The rows that this replica might run.
  Range reach(int64_t batch_size) const;
  // As a StageRun's. The values have all the rows within reach.
  ValueMap forward(const Step& step, const ValueMap& values);
  void backward(ValueMap gradients);

  // The rows that a replica ran in the last step. Another's are known after that step's
  // collectives.
  Range rows_of(int replica) const;

 private:
  struct Piece {
    Range rows;
    StageRun run;
    ValueMap results;
  };

  // The rows around each border.
  std::vector<Range> zones(int64_t batch_size) const;
  void take_pieces(const std::function<void(Range)>& run) const;

  const Plan& plan_;
  Claims& claims_;
  int own_;
  StageContext head_;  // the nodes that run piece by piece
  StageContext tail_;
  int64_t batch_size_ = 0;
  std::vector<Range> zones_;
  std::deque<Piece> pieces_;  // in the order of their rows
  std::optional<StageRun> rest_;
};

}  // namespace abreast::engine
