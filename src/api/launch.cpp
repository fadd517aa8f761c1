#include "api/launch.h"

#include <unistd.h>

#include <algorithm>

#include "base/overloaded.h"
#include "base/random.h"
#include "base/text.h"

namespace abreast {

Launcher::Launcher(const PreparedJob& prepared, Fleet& fleet, Chronicle& chronicle,
                   Console& console, Outputs outputs)
    : prepared_(prepared),
      fleet_(fleet),
      chronicle_(chronicle),
      console_(console),
      outputs_(std::move(outputs)),
      assignment_(prepared.job, prepared.options.even_shares, chronicle),
      muster_(fleet, console, prepared.options.min_hosts),
      routing_({prepared.options.transport, prepared.options.forget_links},
               [this](const Event& event) { chronicle_.note_once(event); }),
      recovery_(prepared.options.max_restarts) {}

Saved Launcher::run(std::optional<Checkpoint> checkpoint) {
  while (!attempt(checkpoint)) {
    fleet_.waiting().throw_if_interrupted();
    if (outputs_.keeper != nullptr) checkpoint = outputs_.keeper->restore();
  }
  return state_.result.value_or(Saved());
}

void Launcher::prepare_attempt(const std::optional<Checkpoint>& checkpoint) {
  const Manifest manifest = checkpoint ? checkpoint->manifest : Manifest();
  const int64_t steps = manifest.position.steps;
  chronicle_.rewind(manifest);
  if (manifest.micro_batch_size > 0) assignment_.pin_micro_batch(manifest.micro_batch_size);
  for (Event event : muster_.gather()) {
    event.step = steps;
    chronicle_.note(event);
  }
  const std::map<int, Offer> offers = fleet_.offers();
  job_ = assignment_.next(make_roster(offers, fleet_.station().cluster.tasks_share_hosts));
  job_.transport = routing_.choose(job_.roster, offers).transport;
  // Over shared memory the cores themselves do the reducing, so there is nothing to hide, and each
  // early bucket would be one more place to wait for the slowest worker.
  job_.planning.request.overlap =
      job_.transport != Transport::shared_memory || job_.roster.spans_hosts();
  job_.position = manifest.position;
  if (outputs_.keeper != nullptr && outputs_.keeper->stream() > 0)
    job_.seed = RandomKey(job_.seed).with("stream").bits(outputs_.keeper->stream());
  if (checkpoint) job_.files.checkpoint = {checkpoint->path, checkpoint->state.get()};
  if (job_.task == Task::predict) {
    const auto is_here = [](const Post& post) { return post.task == 0; };
    job_.files.predictions.name = outputs_.result.name;
    if (std::ranges::all_of(job_.roster.posts, is_here)) job_.files.predictions = outputs_.result;
  }

  chronicle_.begin_attempt(job_.roster, job_.transport);
  const std::string whence =
      steps > 0 ? fmt::format("the checkpoint of step {}", steps) : "the start";
  if (attempts_++ > 0) {
    chronicle_.note({"restarted", "", steps, "starting the workers again, from " + whence});
  } else if (checkpoint) {
    chronicle_.note({"resumed", "", steps, "going on from " + whence});
  }
  state_ = {};
}

bool Launcher::attempt(const std::optional<Checkpoint>& checkpoint) {
  prepare_attempt(checkpoint);
  try {
    try {
      run_attempt(fleet_, job_, routing_.route().environment, *this);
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
  routing_.acquit();
  for (const int worker : fleet_.halt()) {
    drop(worker,
         "its worker will not die, as when it is stuck in a driver; the device may need a "
         "reset, or the host a reboot");
  }
  if (outputs_.keeper != nullptr) outputs_.keeper->end_attempt();
  while (reviewing_ && !reviewing_->chore.is_done() && !SignalWatch::is_urgent())
    fleet_.turn(reviewing_->chore.descriptor());
  reviewing_.reset();
}

void Launcher::drop(int worker, const std::string& reason) {
  assignment_.drop(job_.roster.posts.at(worker));
  chronicle_.note({"dropped", job_.roster.names()[worker], chronicle_.steps(),
                   "the device is lost: " + reason});
}

void Launcher::recover(const Fault& given) {
  Cause cause = given.cause();
  const int culprit = cause.workers.empty() ? -1 : cause.workers.front();
  // One that the kernel killed could not say what its plan had expected.
  if (const auto& settled = assignment_.settled(); cause.kind == Cause::Kind::no_memory &&
                                                   !cause.planned_bytes && settled &&
                                                   culprit < std::ssize(settled->planned_bytes)) {
    cause.planned_bytes = settled->planned_bytes[culprit];
  }
  const Fault fault(given, cause);
  const Remedy remedy = recovery_.decide(fault, {job_.roster.posts, routing_.has_another(),
                                                 routing_.has_worked(), fleet_.waiting().now()});
  const std::string device = culprit < 0 ? "" : job_.roster.names()[culprit];
  if (remedy == Remedy::change_route) {
    routing_.condemn(fault);
    return;
  }
  // A program goes on after its result, and what it does then cannot be done again.
  const bool is_after_training = state_.result && prepared_.options.own.is_program;
  if (is_after_training) throw Fault(fault);
  const bool is_moot = fleet_.waiting().stop_request() || state_.result;
  if (remedy == Remedy::give_up && !is_moot) {
    chronicle_.note({"error", device, cause.step, fault.what()});
    if (cause.in_link_test && cause.kind == Cause::Kind::link) {
      throw Fault(Error(Failure::device, "{} failed, and no other transport is left: {}",
                        routing_.route().name, fault.what())
                      .with_hint(routing_.route().fix),
                  cause);
    }
    if (!recovery_.is_exhausted() || !fault.hint().empty()) throw Fault(fault);
    throw Fault(Error(fault).with_hint(fmt::format("--max-restarts {} allows no more restarts",
                                                   prepared_.options.max_restarts)),
                cause);
  }
  if (remedy == Remedy::plan_more_tightly) {
    assignment_.tighten(job_.roster.posts[culprit], *cause.planned_bytes);
    chronicle_.note(
        {"replanned", device, cause.step, fault.what() + std::string("; planning more tightly")});
    return;
  }
  chronicle_.note({"fault", device, cause.step, fault.what()});
  if (remedy == Remedy::drop_device) {
    drop(culprit, fmt::format("it has failed {} times", Recovery::kStrikes));
  }
}

void Launcher::before_link_test() {
  state_.link_test_began = fleet_.waiting().now();
  routing_.begin_test();
}

void Launcher::take(int worker, Message message) {
  std::visit(Overloaded{[&](LinksPassed& passed) {
                          routing_.pass_test(passed.all_reduce_bytes_per_second);
                          chronicle_.take(passed, fleet_.waiting().now() - state_.link_test_began);
                        },
                        [&](Planned& planned) {
                          assignment_.settle(planned.settled);
                          chronicle_.take(std::move(planned));
                        },
                        [&](Advanced& advanced) { chronicle_.take(advanced); },
                        [&](EpochEnded& ended) { chronicle_.take(ended); },
                        [&](DeviceUsage& usage) {
                          state_.is_running = true;
                          chronicle_.take(worker, std::move(usage));
                        },
                        [&](Traced& traced) { chronicle_.take(worker, std::move(traced)); },
                        [&](Event& event) { chronicle_.note(std::move(event)); },
                        [&](DraftWanted& wanted) { state_.wanted = {worker, std::move(wanted)}; },
                        [&](Saved& saved) { take(std::move(saved)); },
                        [&](Review& review) { begin_review(worker, review); },
                        [](auto&) { throw internal_error("a worker said something out of turn"); }},
             message);
}

void Launcher::grant_draft() {
  const auto [worker, wanted] = *std::exchange(state_.wanted, std::nullopt);
  if (wanted.checkpoint) {
    outputs_.keeper->begin(worker, wanted);
    return;
  }
  const int descriptor = wanted.is_for_review ? outputs_.review_file : outputs_.result.descriptor;
  check_system(ftruncate(descriptor, 0), "ftruncate");
  state_.awaited = wanted.is_for_review ? State::Awaited::weights : State::Awaited::result;
  fleet_.give_draft(worker, descriptor);
}

void Launcher::take(Saved saved) {
  const State::Awaited awaited = std::exchange(state_.awaited, State::Awaited::nothing);
  if (awaited == State::Awaited::nothing) {
    outputs_.keeper->take(saved);
    return;
  }
  if (!saved.problem.empty()) throw bad_input("{}: {}", outputs_.result.name, saved.problem);
  if (awaited == State::Awaited::result) state_.result = std::move(saved);
}

void Launcher::begin_review(int worker, const Review& review) {
  const auto reply = std::make_shared<Reply>();
  if (review.kind != Review::Kind::step) console_.clear();
  Chore chore([reply, work = outputs_.review(review, state_.result.value_or(Saved()))](
                  const Chore::Tick&) { *reply = work(); });
  if (review.kind == Review::Kind::salvage) state_.result.reset();  // the job is not done
  reviewing_.emplace(Reviewing{worker, reply, std::move(chore)});
}

void Launcher::attend_to_review() {
  if (!reviewing_) return;
  ++review_ticks_;  // a user's callback has no deadline
  if (!reviewing_->chore.is_done()) return;
  Reviewing done = *std::exchange(reviewing_, std::nullopt);
  done.chore.finish();
  fleet_.tell(done.worker, *done.reply);
}

Client::Status Launcher::attend() {
  Keeper* keeper = outputs_.keeper;
  if (keeper != nullptr) keeper->attend();
  const auto is_keeping = [&] { return keeper != nullptr && keeper->is_busy(); };
  if (state_.wanted && !is_keeping()) grant_draft();

  attend_to_review();
  if (outputs_.bulletin != nullptr) outputs_.bulletin->attend();

  const bool can_save = keeper != nullptr && state_.is_running && !SignalWatch::is_urgent() &&
                        !(state_.result && prepared_.options.own.is_program);
  const bool must_stop = fleet_.waiting().stop_request() || fleet_.has_leaver() ||
                         (can_save && muster_.has_newcomer());
  if (must_stop && !can_save) state_.was_cut_short = true;
  if (must_stop && can_save && !std::exchange(state_.is_stopping, true)) {
    if (fleet_.waiting().stop_request())
      console_.say("finishing the step and saving; Ctrl-C now exits at once");
    for (int worker = 0; worker < std::ssize(job_.roster.posts); ++worker) {
      fleet_.tell(worker, Requests{.stop = true});
    }
  }
  if (can_save && assignment_.settled() && keeper->is_due()) {
    fleet_.tell(assignment_.settled()->stored.plan.devices().front(), Requests{.checkpoint = true});
  }
  const int keeping = keeper != nullptr ? keeper->descriptor() : -1;
  return {.gives_up = state_.was_cut_short,
          .is_busy = state_.awaited != State::Awaited::nothing || is_keeping(),
          .progress = review_ticks_ + (keeper != nullptr ? keeper->progress() : 0),
          .descriptor = reviewing_ ? reviewing_->chore.descriptor() : keeping};
}

}  // namespace abreast
