#include "agent/supervisor/halting.h"

#include <algorithm>

namespace abreast::engine {
namespace {

using State = LocalWorker::State;

// For a worker to come to its next collective, beside the time of two steps, and to let go.
constexpr Seconds kGrace{2};
// After one offer, for another of a later step.
constexpr Seconds kWaitForBetter{0.1};
constexpr Seconds kLongestSavingPause{30};

}  // namespace

Halting::Halting(std::list<LocalWorker>& workers, Settings settings, Seconds now)
    : workers_(workers), settings_(std::move(settings)), deadline_(now) {
  const auto& [mode, culprits] = settings_.halt;
  for (LocalWorker& worker : workers_) {
    const WorkerStatus status = worker.heartbeat.read();
    const bool is_idle = worker.state == State::idle;
    if (mode == Halt::Mode::kill || status.heartbeats == 0 ||
        (!is_idle && std::ranges::count(culprits, worker.id) > 0)) {
      worker.kill();
    } else if (!is_idle) {
      worker.tell(Abort{});
      worker.state = State::aborted;
      if (status.phase_info.step > settings_.start.position.steps)
        deadline_ = std::max(deadline_, now + kGrace + 2 * Seconds(status.step_seconds));
    }
  }
}

bool Halting::any(State state) const {
  return std::ranges::count(workers_, state, &LocalWorker::state) > 0;
}

void Halting::take(LocalWorker& worker, WorkerMessage message) {
  if (auto* paused = std::get_if<Paused>(&message)) {
    worker.state = State::paused;
    worker.mark = std::move(paused->mark);
  } else if (std::holds_alternative<Idle>(message)) {
    worker.state = State::idle;
  } else if (const auto* saved = std::get_if<Saved>(&message);
             saved != nullptr && worker.state == State::saving) {
    worker.state = State::released;
    result_.problem = saved->problem;
    if (saved->problem.empty()) result_.rescued = std::move(draft_);
  }
}

void Halting::begin_saving(LocalWorker& worker, Seconds now) {
  const StepMark mark = *std::exchange(worker.mark, std::nullopt);
  draft_ = std::make_shared<Checkpoint>();
  draft_->manifest = manifest_at(mark, settings_.start, settings_.has_callbacks);
  draft_->samples = mark.samples;
  try {
    draft_->state = has_room_for_state(settings_.host, mark.state_bytes)
                        ? anonymous_file("abreast-state")
                        : temporary_file();
  } catch (const Error& error) {
    result_.problem = error.what();
    return;
  }
  worker.tell(StagingFile{shared_path(draft_->state.get())});
  worker.state = State::saving;
  deadline_ = now + kLongestSavingPause;
}

bool Halting::rescue(Seconds now) {
  if (result_.rescued) return true;
  if (const auto saver = std::ranges::find(workers_, State::saving, &LocalWorker::state);
      saver != workers_.end()) {
    const WorkerStatus status = saver->sample();
    if (std::exchange(saver_progress_, status.progress) != status.progress)
      deadline_ = now + kLongestSavingPause;
    if (now < deadline_ && !status.is_stopped) return false;
    saver->kill();
  }
  if (draft_) deadline_ = std::min(deadline_, now + kGrace);
  // Among equals it is the first worker, which alone may hold what a script keeps for its output.
  const auto offered_steps = [](const LocalWorker& worker) {
    return worker.state == State::paused && worker.mark ? worker.mark->position.steps : 0;
  };
  const auto best = std::ranges::max_element(workers_, {}, offered_steps);
  const bool more_may_come = any(State::aborted) && now < deadline_;
  if (best == workers_.end() || offered_steps(*best) == 0) return !more_may_come;
  if (!first_offer_) first_offer_ = now;
  if (!more_may_come || now >= *first_offer_ + kWaitForBetter) begin_saving(*best, now);
  return false;
}

bool Halting::release(Seconds now) {
  const bool keeps = settings_.halt.mode == Halt::Mode::keep;
  for (LocalWorker& worker : workers_) {
    if (!keeps || (worker.state != State::idle && now >= deadline_)) worker.kill();
    if (worker.state != State::paused) continue;
    worker.tell(StagingFile{});
    worker.state = State::released;
  }
  return !any(State::aborted) && !any(State::released);
}

bool Halting::bury(Seconds now) {
  workers_.remove_if([](LocalWorker& worker) { return worker.process->poll().has_value(); });
  if (any(State::killed) && now < deadline_) return false;
  for (const LocalWorker& worker : workers_) {
    if (worker.state == State::killed) result_.unkillable.push_back(worker.id);
  }
  workers_.remove_if([](const LocalWorker& worker) { return worker.state == State::killed; });
  return true;
}

std::optional<HaltResult> Halting::update(Seconds now) {
  for (LocalWorker& worker : workers_) {
    const bool has_ended = worker.process->poll().has_value();
    for (WorkerMessage& message : worker.receive()) {
      if (worker.state != State::killed) take(worker, std::move(message));
    }
    if (has_ended) worker.state = State::killed;
  }
  if (stage_ == Stage::rescuing && rescue(now))
    std::tie(stage_, deadline_) = std::pair(Stage::releasing, now + kGrace);
  if (stage_ == Stage::releasing && release(now))
    std::tie(stage_, deadline_) = std::pair(Stage::burying, now + settings_.death_deadline);
  return stage_ == Stage::burying && bury(now) ? std::optional(result_) : std::nullopt;
}

}  // namespace abreast::engine
