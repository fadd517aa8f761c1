#include "agent/supervisor/recovery.h"

#include <algorithm>

namespace abreast::engine {
namespace {

using Kind = Cause::Kind;

constexpr Seconds kForgivenAfter{3600};
constexpr int kMostTighterPlans = 5;

}  // namespace

bool Recovery::would_repeat(const Fault& fault, const Record& record,
                            const Situation& situation) const {
  const Cause& cause = fault.cause();
  if (cause.kind == Kind::mismatch || fault.failure() == Failure::user) return true;
  // A deadlock may have been a race, but not if it comes again in the same place.
  if (cause.kind == Kind::deadlock) {
    return std::ranges::any_of(records_, [&](const Record& earlier) {
      return earlier.cause.kind == cause.kind && earlier.cause.step == cause.step;
    });
  }
  // A GPU can raise an error of its own, such as a fault in its memory. A CPU raises only ours.
  if (cause.kind == Kind::error &&
      (cause.workers.empty() || !situation.ranks[cause.workers[0]].device.is_gpu())) {
    return true;
  }
  if (cause.kind != Kind::error && cause.kind != Kind::crashed) return false;
  return std::ranges::any_of(records_, [&](const Record& earlier) {
    return earlier.device != record.device && earlier.cause.kind == cause.kind &&
           earlier.cause.step == cause.step && earlier.cause.symptom == cause.symptom;
  });
}

RecoveryAction Recovery::decide(const Fault& fault, const Situation& situation) {
  const Cause& cause = fault.cause();
  std::erase_if(records_, [&](const Record& r) { return situation.now - r.time > kForgivenAfter; });
  Record record{.cause = cause, .time = situation.now};
  if (cause.kind != Kind::link && !cause.workers.empty()) {
    record.device = situation.ranks[cause.workers[0]].key;
  }

  if (cause.kind == Kind::no_memory && cause.planned_bytes) {
    return ++tighter_plans_ > kMostTighterPlans ? RecoveryAction::give_up
                                                : RecoveryAction::plan_more_tightly;
  }
  if (cause.kind == Kind::no_memory) return RecoveryAction::give_up;
  // A broken link may as well crash or freeze a worker as hang it.
  const bool is_anothers_doing = cause.kind == Kind::killed || cause.kind == Kind::host;
  const bool is_common = cause.kind == Kind::error && cause.workers.empty();
  if (cause.in_link_test && !is_anothers_doing && !is_common) {
    if (situation.has_another_route) return RecoveryAction::change_route;
    if (!situation.route_has_worked) return RecoveryAction::give_up;
  } else if (would_repeat(fault, record, situation)) {
    return RecoveryAction::give_up;
  }
  is_exhausted_ = std::ssize(records_) >= most_restarts_;
  if (is_exhausted_) return RecoveryAction::give_up;

  records_.push_back(record);
  if (cause.kind == Kind::link && situation.has_another_route) {
    const auto is_link = [](const Record& r) { return r.cause.kind == Kind::link; };
    if (std::ranges::count_if(records_, is_link) % 2 == 0) return RecoveryAction::change_route;
  }
  if (record.device.empty() ||
      std::ranges::count(records_, record.device, &Record::device) < kStrikes) {
    return RecoveryAction::restart;
  }
  return RecoveryAction::drop_device;
}

}  // namespace abreast::engine
