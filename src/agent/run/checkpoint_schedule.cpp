#include "agent/run/checkpoint_schedule.h"

#include "agent/supervisor/checkpoint.h"
#include "base/text.h"

namespace abreast::engine {

using Redundancy = PlanReport::Redundancy;

CheckpointSchedule::CheckpointSchedule(const Job& job, Host host, Seconds now)
    : config_(job.recovery),
      has_user_code_(job.has_user_code),
      host_(std::move(host)),
      last_copy_(now),
      last_disk_(now) {}

std::string CheckpointSchedule::adopt(const PlanReport& planned) {
  constexpr double kBytesPerSecond = 1e9;
  redundancy_ = planned.redundancy;
  state_bytes_ = planned.state_bytes;
  // This is a guess, until a pause has been measured.
  pause_ =
      Seconds(static_cast<double>(state_bytes_) / kBytesPerSecond + (has_user_code_ ? 0.02 : 0));
  if (redundancy_ == Redundancy::replicated)
    return "after a fault, training goes on from the state of another replica";
  if (has_room_for_state(host_, state_bytes_))
    return "after a fault, training goes on from a mirror of the state in host memory";
  return fmt::format(
      "after a fault, training goes on from the last checkpoint, since host memory "
      "has no room to mirror {}",
      format_bytes(state_bytes_));
}

// By default, checkpoints cost at most 0.5% of the run's time.
bool CheckpointSchedule::is_disk_due(Seconds now) const {
  return config_.checkpoint_steps == 0 &&
         now - last_disk_ >=
             config_.checkpoint_interval.value_or(std::max(Seconds(60), 200 * pause_));
}

// Mirrors cost at most 2% where they are all that there is of a shard or a stage, and otherwise
// 0.25%. Replicas need one only if all of them are lost, or if none can undo its step.
bool CheckpointSchedule::is_mirror_due(Seconds now) const {
  const Seconds least(redundancy_ == Redundancy::replicated ? 5 : 1);
  const Seconds interval =
      std::max(least, (redundancy_ == Redundancy::divided ? 50 : 400) * pause_);
  return config_.max_restarts > 0 && now - last_copy_ >= interval &&
         has_room_for_state(host_, state_bytes_);
}

void CheckpointSchedule::note_copy(Seconds now, bool is_for_disk) {
  last_copy_ = now;
  if (is_for_disk) last_disk_ = now;
}

}  // namespace abreast::engine
