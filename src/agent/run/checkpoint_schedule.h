#pragma once

#include <optional>
#include <string>

#include "base/clock.h"
#include "core/hardware/host.h"
#include "core/job/messages.h"

namespace abreast::engine {

// Says when to ask the workers for their state, and whether it goes to the disk or only to a mirror
// in host memory. Both intervals follow the pause that the last request caused.
class CheckpointSchedule {
 public:
  CheckpointSchedule(const Job& job, Host host, Seconds now);

  // Returns a sentence for the plan, on where its state comes from after a fault.
  std::string adopt(const PlanReport& planned);
  // An attempt has begun to train.
  void begin(Seconds now) { last_copy_ = now; }
  bool is_disk_due(Seconds now) const;
  bool is_mirror_due(Seconds now) const;
  void note_copy(Seconds now, bool is_for_disk);
  void set_pause(Seconds pause) { pause_ = pause; }

 private:
  RecoveryConfig config_;
  bool has_user_code_;
  Host host_;
  PlanReport::Redundancy redundancy_ = PlanReport::Redundancy::none;
  int64_t state_bytes_ = 0;
  Seconds pause_{0};
  Seconds last_copy_;
  Seconds last_disk_;
};

}  // namespace abreast::engine
