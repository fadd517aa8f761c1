#include "agent/run/launcher.h"

#include <unistd.h>

#include <algorithm>

#include "base/overloaded.h"
#include "base/random.h"
#include "base/text.h"

namespace abreast::engine {

Launcher::Launcher(const PreparedJob& prepared, WorkerGroup& group, RunRecorder& recorder,
                   Console& console, Outputs outputs)
    : prepared_(prepared),
      group_(group),
      recorder_(recorder),
      console_(console),
      outputs_(std::move(outputs)),
      attempts_(prepared.job(), recorder),
      quorum_(group, console, prepared.job().recovery.min_hosts),
      routing_({prepared.job().devices.transport, prepared.job().recovery.forget_links},
               [this](const Event& event) { recorder_.note_once(event); }),
      recovery_(prepared.job().recovery.max_restarts) {}

Saved Launcher::run(std::optional<Checkpoint> checkpoint) {
  while (!attempt(checkpoint)) {
    group_.event_loop().throw_if_interrupted();
    if (outputs_.checkpoints != nullptr) checkpoint = outputs_.checkpoints->restore();
  }
  return state_.result.value_or(Saved());
}

void Launcher::prepare_attempt(const std::optional<Checkpoint>& checkpoint) {
  const Manifest manifest = checkpoint ? checkpoint->manifest : Manifest();
  const int64_t steps = manifest.position.steps;
  recorder_.rewind(manifest);
  if (manifest.micro_batch_size > 0) attempts_.pin_micro_batch(manifest.micro_batch_size);
  for (Event event : quorum_.gather()) {
    event.step = steps;
    recorder_.note(event);
  }
  const std::map<int, NodeResources> nodes = group_.nodes();
  job_ = attempts_.next(make_topology(nodes, group_.node().cluster.tasks_share_hosts));
  job_.attempt.transport = routing_.choose(job_.attempt.topology, nodes).transport;
  job_.attempt.position = manifest.position;
  if (outputs_.checkpoints != nullptr && outputs_.checkpoints->stream() > 0)
    job_.training.seed =
        RandomKey(job_.training.seed).with("stream").bits(outputs_.checkpoints->stream());
  if (checkpoint) job_.files.checkpoint = {checkpoint->path, checkpoint->state.get()};
  if (job_.task == Task::predict) {
    const auto is_here = [](const RankInfo& info) { return info.task == 0; };
    job_.files.predictions.name = outputs_.result.name;
    if (std::ranges::all_of(job_.attempt.topology.ranks, is_here))
      job_.files.predictions = outputs_.result;
  }

  recorder_.begin_attempt(job_.attempt.topology, job_.attempt.transport);
  const std::string whence =
      steps > 0 ? fmt::format("the checkpoint of step {}", steps) : "the start";
  if (attempt_count_++ > 0) {
    recorder_.note({"restarted", "", steps, "starting the workers again, from " + whence});
  } else if (checkpoint) {
    recorder_.note({"resumed", "", steps, "going on from " + whence});
  }
  state_ = {};
}

bool Launcher::attempt(const std::optional<Checkpoint>& checkpoint) {
  prepare_attempt(checkpoint);
  try {
    try {
      run_attempt(group_, job_, routing_.route().environment, *this);
    } catch (const Fault& fault) {
      state_.was_cut_short = true;
      recover(fault);
    }
  } catch (const std::exception&) {
    end_attempt();
    throw;
  }
  end_attempt();
  return state_.result || (!state_.was_cut_short && !state_.is_stopping);
}

void Launcher::end_attempt() {
  routing_.clear_attempt();
  for (const int worker : group_.halt()) {
    drop(worker,
         "its worker will not die, as when it is stuck in a driver; the device may need a "
         "reset, or the host a reboot");
  }
  if (outputs_.checkpoints != nullptr) outputs_.checkpoints->end_attempt();
  while (callback_ && !callback_->background.is_done() && !SignalWatch::is_urgent())
    group_.turn(callback_->background.descriptor());
  callback_.reset();
}

void Launcher::drop(int worker, const std::string& reason) {
  attempts_.drop(job_.attempt.topology.ranks.at(worker));
  recorder_.note({"dropped", job_.attempt.topology.names()[worker], recorder_.steps(),
                  "the device is lost: " + reason});
}

void Launcher::recover(const Fault& given) {
  Cause cause = given.cause();
  const int culprit = cause.workers.empty() ? -1 : cause.workers.front();
  // A worker that the kernel killed could not report how much memory its plan had expected.
  if (const auto& committed = attempts_.committed();
      cause.kind == Cause::Kind::no_memory && !cause.planned_bytes && committed &&
      culprit < std::ssize(committed->planned_bytes)) {
    cause.planned_bytes = committed->planned_bytes[culprit];
  }
  const Fault fault(given, cause);
  const RecoveryAction action =
      recovery_.decide(fault, {job_.attempt.topology.ranks, routing_.has_another(),
                               routing_.has_worked(), group_.event_loop().now()});
  const std::string device = culprit < 0 ? "" : job_.attempt.topology.names()[culprit];
  if (action == RecoveryAction::change_route) {
    routing_.mark_failed(fault);
    return;
  }
  // A program goes on after its result, and what it does then cannot be done again.
  const bool is_after_training = state_.result && prepared_.options.user.is_program;
  if (is_after_training) throw Fault(fault);
  const bool is_moot = group_.event_loop().stop_request() || state_.result;
  if (action == RecoveryAction::give_up && !is_moot) {
    recorder_.note({"error", device, cause.step, fault.what()});
    if (cause.in_link_test && cause.kind == Cause::Kind::link) {
      throw Fault(Error(Failure::device, "{} failed, and no other transport is left: {}",
                        routing_.route().name, fault.what())
                      .with_hint(routing_.route().fix),
                  cause);
    }
    if (!recovery_.is_exhausted() || !fault.hint().empty()) throw Fault(fault);
    throw Fault(Error(fault).with_hint(fmt::format("--max-restarts {} allows no more restarts",
                                                   prepared_.job().recovery.max_restarts)),
                cause);
  }
  if (action == RecoveryAction::plan_more_tightly) {
    attempts_.tighten(job_.attempt.topology.ranks[culprit], *cause.planned_bytes);
    recorder_.note(
        {"replanned", device, cause.step, fault.what() + std::string("; planning more tightly")});
    return;
  }
  recorder_.note({"fault", device, cause.step, fault.what()});
  if (action == RecoveryAction::drop_device) {
    drop(culprit, fmt::format("it has failed {} times", Recovery::kStrikes));
  }
}

void Launcher::before_link_test() {
  state_.link_test_began = group_.event_loop().now();
  routing_.begin_test();
}

void Launcher::take(int worker, WorkerMessage message) {
  std::visit(
      Overloaded{[&](LinksPassed& passed) {
                   routing_.pass_test(passed.all_reduce_bytes_per_second);
                   recorder_.take(passed, group_.event_loop().now() - state_.link_test_began);
                 },
                 [&](PlanReport& planned) {
                   attempts_.commit(planned.committed);
                   recorder_.take(std::move(planned));
                 },
                 [&](ProgressUpdate& progress_update) { recorder_.take(progress_update); },
                 [&](EpochEnded& ended) { recorder_.take(ended); },
                 [&](DeviceUsage& usage) {
                   state_.is_running = true;
                   recorder_.take(worker, std::move(usage));
                 },
                 [&](Division& division) { recorder_.take(std::move(division)); },
                 [&](Traced& traced) { recorder_.take(worker, std::move(traced)); },
                 [&](Event& event) { recorder_.note(std::move(event)); },
                 [&](StagingFileRequest& wanted) { state_.wanted = {worker, std::move(wanted)}; },
                 [&](Saved& saved) { take(std::move(saved)); },
                 [&](CallbackRequest& callback) { begin_callback(worker, callback); },
                 [](auto&) { throw internal_error("a worker said something out of turn"); }},
      message);
}

void Launcher::grant_staging_file() {
  const auto [worker, wanted] = *std::exchange(state_.wanted, std::nullopt);
  if (wanted.checkpoint) {
    outputs_.checkpoints->begin(worker, wanted);
    return;
  }
  const int descriptor =
      wanted.is_for_callback ? outputs_.callback_file : outputs_.result.descriptor;
  check_system(ftruncate(descriptor, 0), "ftruncate");
  state_.awaited = wanted.is_for_callback ? State::Awaited::weights : State::Awaited::result;
  group_.give_staging_file(worker, descriptor);
}

void Launcher::take(Saved saved) {
  const State::Awaited awaited = std::exchange(state_.awaited, State::Awaited::nothing);
  if (awaited == State::Awaited::nothing) {
    outputs_.checkpoints->take(saved);
    return;
  }
  if (!saved.problem.empty()) throw bad_input("{}: {}", outputs_.result.name, saved.problem);
  if (awaited == State::Awaited::result) state_.result = std::move(saved);
}

void Launcher::begin_callback(int worker, const CallbackRequest& callback) {
  const auto reply = std::make_shared<CallbackReply>();
  if (callback.kind != CallbackRequest::Kind::step) console_.clear();
  BackgroundTask background(
      [reply, work = outputs_.callback(callback, state_.result.value_or(Saved()))](
          const BackgroundTask::Tick&) { *reply = work(); });
  if (callback.kind == CallbackRequest::Kind::salvage)
    state_.result.reset();  // the job is not done
  callback_.emplace(RunningCallback{worker, reply, std::move(background)});
}

void Launcher::update_callback() {
  if (!callback_) return;
  ++callback_ticks_;  // a user's callback has no deadline
  if (!callback_->background.is_done()) return;
  RunningCallback done = *std::exchange(callback_, std::nullopt);
  done.background.finish();
  group_.tell(done.worker, *done.reply);
}

AttemptDelegate::Status Launcher::update() {
  CheckpointManager* checkpoints = outputs_.checkpoints;
  if (checkpoints != nullptr) checkpoints->update();
  const auto is_saving = [&] { return checkpoints != nullptr && checkpoints->is_busy(); };
  if (state_.wanted && !is_saving()) grant_staging_file();

  update_callback();
  if (outputs_.progress_writer != nullptr) outputs_.progress_writer->update();

  const bool can_save = checkpoints != nullptr && state_.is_running && !SignalWatch::is_urgent() &&
                        !(state_.result && prepared_.options.user.is_program);
  const bool must_stop = group_.event_loop().stop_request() || group_.has_leaver() ||
                         (can_save && quorum_.has_newcomer());
  if (must_stop && !can_save) state_.was_cut_short = true;
  if (must_stop && can_save && !std::exchange(state_.is_stopping, true)) {
    if (group_.event_loop().stop_request())
      console_.say("finishing the step and saving; Ctrl-C now exits at once");
    for (int worker = 0; worker < std::ssize(job_.attempt.topology.ranks); ++worker) {
      group_.tell(worker, Requests{.stop = true});
    }
  }
  if (can_save && attempts_.committed() && checkpoints->is_due()) {
    group_.tell(attempts_.committed()->stored.plan.devices().front(), Requests{.checkpoint = true});
  }
  const int saving = checkpoints != nullptr ? checkpoints->descriptor() : -1;
  return {.gives_up = state_.was_cut_short,
          .is_busy = state_.awaited != State::Awaited::nothing || is_saving(),
          .progress = callback_ticks_ + (checkpoints != nullptr ? checkpoints->progress() : 0),
          .descriptor = callback_ ? callback_->background.descriptor() : saving};
}

}  // namespace abreast::engine
