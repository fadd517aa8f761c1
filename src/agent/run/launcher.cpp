#include "agent/run/launcher.h"

#include <unistd.h>

#include <algorithm>

#include "base/overloaded.h"
#include "base/random.h"
#include "base/text.h"

namespace abreast::engine {

Launcher::Launcher(const Chief& chief, Outputs outputs)
    : prepared_(chief.prepared),
      group_(chief.group),
      recorder_(chief.recorder),
      console_(group_.agent().console),
      outputs_(std::move(outputs)),
      attempts_(prepared_.job(), recorder_),
      quorum_(chief.quorum),
      routing_({prepared_.job().devices.transport, prepared_.job().recovery.forget_links},
               [this](const Event& event) { recorder_.note_once(event); }),
      recovery_(prepared_.job().recovery.max_restarts) {}

Saved Launcher::run() try {
  while (!attempt()) {
    group_.event_loop().throw_if_interrupted();
    for (Event event : quorum_.gather()) {
      event.step = recorder_.steps();
      recorder_.note(event);
    }
  }
  return state_.result.value_or(Saved());
} catch (const Deposed&) {
  throw;
} catch (const std::exception&) {
  // The newest state outlives a job that ends for no fault of its own.
  const bool is_mishap = state_.halt.mode != Halt::Mode::kill || group_.event_loop().stop_request();
  if (outputs_.checkpoints != nullptr && is_mishap && !SignalWatch::is_urgent())
    outputs_.checkpoints->save_newest();
  throw;
}

CheckpointPtr Launcher::prepare_attempt() {
  CheckpointPtr from = outputs_.checkpoints != nullptr ? outputs_.checkpoints->newest()
                                                       : std::make_shared<Checkpoint>();
  const Manifest& manifest = from->manifest;
  recorder_.rewind(*from);
  if (manifest.micro_batch_size > 0) attempts_.pin_micro_batch(manifest.micro_batch_size);
  const std::map<int, NodeResources> nodes = group_.nodes();
  job_ = attempts_.next(make_topology(nodes, group_.context().cluster.tasks_share_hosts));
  job_.attempt.transport = routing_.choose(job_.attempt.topology, nodes).transport;
  job_.attempt.position = manifest.position;
  if (manifest.stream > 0)
    job_.training.seed = RandomKey(job_.training.seed).with("stream").bits(manifest.stream);
  job_.files.checkpoint.name = from->path.empty() ? "the rescued state" : from->path.string();
  if (job_.task == Task::predict) {
    const auto is_here = [&](const RankInfo& info) { return info.task == group_.agent().rank(); };
    job_.files.predictions.name = outputs_.result.name;
    if (std::ranges::all_of(job_.attempt.topology.ranks, is_here))
      job_.files.predictions = outputs_.result;
  }

  recorder_.begin_attempt(job_.attempt.topology, job_.attempt.transport);
  note_start(*from);
  state_ = {.began = group_.event_loop().now()};
  return from;
}

void Launcher::note_start(const Checkpoint& from) {
  const int64_t steps = from.steps();
  const std::string whence =
      steps == 0
          ? "the start"
          : fmt::format("the {} of step {}", from.path.empty() ? "state" : "checkpoint", steps);
  if (attempt_count_++ > 0) {
    recorder_.note({"restarted", "", steps, "training starts again from " + whence});
  } else if (steps > 0) {
    recorder_.note({"resumed", "", steps, "going on from " + whence});
  }
}

bool Launcher::attempt() {
  const CheckpointPtr from = prepare_attempt();
  try {
    try {
      run_attempt(group_, job_, routing_.route().environment, *this, from);
    } catch (const Fault& fault) {
      state_.was_cut_short = true;
      recover(fault);
    }
  } catch (const std::exception&) {
    end_attempt();
    throw;
  }
  end_attempt();
  if (state_.replans) attempts_.measure_again();
  return state_.result || (!state_.was_cut_short && !state_.is_stopping);
}

void Launcher::end_attempt() {
  routing_.clear_attempt();
  const HaltResult halted = group_.halt(state_.halt);
  if (!halted.problem.empty())
    recorder_.note(
        {"note", "", recorder_.steps(), "the last step could not be undone: " + halted.problem});
  for (const int worker : halted.unkillable) {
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

void Launcher::choose_halt(const Fault& fault, RecoveryAction action) {
  const Cause& cause = fault.cause();
  // Both ends of a link are sound, but what they have of its transport may not be.
  const bool is_link = cause.kind == Cause::Kind::link;
  const bool is_same_plan =
      action == RecoveryAction::restart || action == RecoveryAction::drop_device;
  const bool is_mishap = fault.failure() == Failure::device || fault.failure() == Failure::memory;
  if (job_.task == Task::train && !state_.result &&
      (action != RecoveryAction::give_up || is_mishap)) {
    state_.halt = {is_same_plan && !is_link ? Halt::Mode::keep : Halt::Mode::rescue,
                   is_link ? std::vector<int>() : cause.workers};
  }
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
  choose_halt(fault, action);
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
                 [&](PlanReport& planned) { take(std::move(planned)); },
                 [&](ProgressUpdate& progress_update) {
                   replanning_.observe(progress_update);
                   recorder_.take(progress_update);
                 },
                 [](LinkTimed&) {}, [&](EpochEnded& ended) { recorder_.take(ended); },
                 [&](DeviceUsage& usage) {
                   if (!std::exchange(state_.is_running, true) && outputs_.checkpoints != nullptr)
                     outputs_.checkpoints->schedule().begin(group_.event_loop().now());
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

void Launcher::take(PlanReport planned) {
  const Seconds now = group_.event_loop().now();
  attempts_.commit(planned.committed);
  replanning_.adopt(planned, now - state_.began, now);
  if (job_.trains()) {
    CheckpointSchedule unused(job_, group_.context().worker_spec.host, now);
    const std::string recovery =
        (outputs_.checkpoints != nullptr ? outputs_.checkpoints->schedule() : unused)
            .adopt(planned);
    if (planned.committed.stored.plan.devices().size() > 1) {
      planned.summary.push_back(recovery);
      planned.explanation_text += fmt::format("\nA{}.\n", recovery.substr(1));
    }
  }
  recorder_.take(std::move(planned));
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

void Launcher::stop_if_wanted(bool can_save) {
  const bool is_asked = group_.event_loop().stop_request().has_value();
  const bool replans = can_save && replanning_.is_due(group_.event_loop().now());
  const bool must_stop =
      is_asked || group_.has_leaver() || replans || (can_save && quorum_.has_newcomer());
  // The tasks that are lost may have had no part in the plan, and may now choose another chief.
  if (job_.task == Task::train && !state_.result && !quorum_.has_majority()) {
    state_.was_cut_short = true;
    state_.halt.mode = Halt::Mode::keep;
  }
  if (must_stop && !can_save && !state_.result) state_.was_cut_short = true;
  if (is_asked && !can_save) state_.was_cut_short = true;
  if (!must_stop || !can_save || std::exchange(state_.is_stopping, true)) return;
  if (is_asked) console_.say("finishing the step and saving; Ctrl-C now exits at once");
  if (replans) {
    replanning_.note_try();
    recorder_.note(
        {"note", "", recorder_.steps(), "measuring again, in case an idle device would now pay"});
  }
  state_.replans = replans;
  for (int worker = 0; worker < std::ssize(job_.attempt.topology.ranks); ++worker)
    group_.tell(worker, Requests{.stop = true});
}

AttemptDelegate::Status Launcher::update() {
  quorum_.update();
  CheckpointManager* checkpoints = outputs_.checkpoints;
  if (checkpoints != nullptr) checkpoints->update();
  const auto is_saving = [&] { return checkpoints != nullptr && checkpoints->is_busy(); };
  if (state_.wanted && !is_saving()) grant_staging_file();

  update_callback();
  if (outputs_.progress_writer != nullptr) outputs_.progress_writer->update();

  const bool can_save = checkpoints != nullptr && state_.is_running && !SignalWatch::is_urgent() &&
                        !(state_.result && prepared_.options.user.is_program);
  stop_if_wanted(can_save);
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
