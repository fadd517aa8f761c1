#include "agent/supervisor/attempt.h"

#include <sys/wait.h>

#include <algorithm>
#include <map>

#include "agent/health/watchdog.h"
#include "agent/supervisor/disk_watch.h"
#include "base/overloaded.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

using Kind = Cause::Kind;

// A transport's error, or a crash inside one, may arrive before the report of what caused it.
constexpr Seconds kWaitForCause{0.5};
constexpr Seconds kWaitForStacks{1.5};
// A stall is looked into at these times, and then at intervals that double.
constexpr Seconds kFirstInquiry{5};
constexpr Seconds kFirstReport{20};

class Attempt {
 public:
  Attempt(WorkerGroup& group, const Job& job, AttemptDelegate& client)
      : group_(group),
        client_(client),
        has_user_code_(job.has_user_code),
        topology_(job.attempt.topology),
        names_(topology_.names()),
        watchdog_(names_, group.context().deadlines, now()),
        has_ended_(names_.size()) {}

  void run() {
    for (AttemptDelegate::Status status;;) {
      for (WorkerEvent& events : group_.turn(status.descriptor))
        std::visit([&](auto& n) { take(n); }, events);
      look_for_lost_tasks();
      watch();
      if (suspect_ && now() >= fault_time_) throw_fault();
      if (suspect_ || in_link_test_) continue;

      status = client_.update();
      const bool have_finished = std::ranges::count(has_ended_, false) == 0;
      if (status.gives_up || (have_finished && !status.is_busy)) return;
      follow_progress(status.progress + group_.traffic(), have_finished);
    }
  }

 private:
  Seconds now() const { return group_.event_loop().now(); }

  void watch() {
    if (const std::optional<Alarm> alarm = watchdog_.check()) {
      const bool wants_stacks = alarm->kind == Alarm::Kind::stuck && !in_link_test_;
      if (wants_stacks && !suspect_) group_.tell(alarm->culprits.front(), DumpStacks{});
      suspect(raise(*alarm), wants_stacks ? kWaitForStacks : Seconds(0));
      return;
    }
    const std::optional<Stall> stall = watchdog_.stall();
    if (!stall || stall->length < kFirstInquiry) next_inquiry_ = kFirstInquiry;
    if (!stall || stall->length < next_inquiry_) return;
    next_inquiry_ *= 2;
    const bool reports = stall->holds_up_others && stall->length >= kFirstReport;
    for (const int worker : stall->workers) {
      // A worker that is still loading its libraries does not listen yet.
      if (watchdog_.status(worker).heartbeats > 0)
        group_.tell(worker,
                    DumpStacks{.only_if_deadlocked = !reports || worker != stall->workers[0]});
    }
  }

  void take_stacks(int worker, const Stacks& stacks) {
    if (stacks.text.empty()) return;
    const WorkerStatus& status = watchdog_.status(worker);
    const std::string doing = describe(status, names_);
    const std::optional<Stall> stall = watchdog_.stall();
    const int64_t step = status.phase_info.step;
    if (!suspect_ && !stacks.is_deadlocked) {
      if (!stall) return;
      client_.take(worker, Event{"slow", names_[worker], step,
                                 fmt::format("it has been {} for {}, {}; the job waits for it\n{}",
                                             doing, format_seconds(stall->length.count()),
                                             when(step), stacks.text)});
      return;
    }
    client_.take(worker, Event{"stacks", names_[worker], step, "it stands here:\n" + stacks.text});
    const std::string symptom = fmt::format(
        "the worker is deadlocked: it was {}, and each of its threads waits for another", doing);
    suspect(suspect_ ? *suspect_
                     : blame(Failure::device, {Kind::deadlock, {worker}, step, symptom}, ""),
            Seconds(0));
  }

  // Watches the progress of file transfers. Once the workers have finished, the watchdog has nobody
  // to watch.
  void follow_progress(int64_t progress, bool have_finished) {
    const bool has_moved = std::exchange(progress_, progress) != progress;
    if (has_moved) watchdog_.note_progress(now());
    disk_.observe(has_moved || !have_finished);
  }

  void take(StatusSampled& sampled) {
    watchdog_.observe(sampled.worker, std::move(sampled.status), now());
  }

  void take(MessageReceived& said) {
    const int worker = said.worker;
    std::visit(Overloaded{[&](Ready&) { take_ready(); }, [&](Entry& entry) { publish(entry); },
                          [&](EntryWanted& wanted) { look_up(worker, wanted.key); },
                          [&](Failed& failed) { take_failure(worker, failed); },
                          [&](Stacks& stacks) { take_stacks(worker, stacks); },
                          [&](Finished&) { end(worker, /*has_finished=*/true); },
                          [&](auto&) { pass_on(said); }},
               said.message);
  }

  void pass_on(MessageReceived& said) {
    // Only a worker that is past the test says anything else, and worker 0's word may come later.
    in_link_test_ = false;
    watchdog_.set_stall_deadline(std::nullopt);
    client_.take(said.worker, std::move(said.message));
  }

  void take_ready() {
    if (++ready_ < std::ssize(names_) || suspect_) return;
    client_.before_link_test();
    in_link_test_ = true;
    watchdog_.set_stall_deadline(group_.context().deadlines.link_test(topology_.has_gpus()));
    watchdog_.note_progress(now());
    for (int worker = 0; worker < ready_; ++worker) group_.tell(worker, TestLinks{});
  }

  void publish(const Entry& entry) {
    table_[entry.key] = entry.value;
    for (const int worker : std::exchange(askers_[entry.key], {})) group_.tell(worker, entry);
  }

  void look_up(int worker, const std::string& key) {
    const auto found = table_.find(key);
    found == table_.end() ? askers_[key].push_back(worker)
                          : group_.tell(worker, Entry{key, found->second});
  }

  void end(int worker, bool has_finished) {
    has_ended_.at(worker) = true;
    watchdog_.retire(worker, has_finished);
  }

  void take_failure(int worker, const Failed& failed) {
    end(worker, /*has_finished=*/false);
    Cause cause{
        .step = failed.step, .symptom = failed.message, .planned_bytes = failed.planned_bytes};
    if (!failed.is_common) cause.workers = {worker};
    if (failed.failure == Failure::memory && !failed.is_common) cause.kind = Kind::no_memory;
    if (failed.caused_by_peer || (in_link_test_ && failed.failure == Failure::device)) {
      const PhaseInfo& phase_info = watchdog_.status(worker).phase_info;
      const bool is_exchange =
          phase_info.phase == Phase::communication && !phase_info.call.is_collective();
      const int other_end = is_exchange ? phase_info.call.peer : failed.other_end;
      cause.kind = Kind::link;
      cause.workers = other_end < 0 ? std::vector{worker} : std::vector{worker, other_end};
    }
    suspect(blame(failed.failure, cause, failed.hint),
            failed.caused_by_peer ? kWaitForCause : Seconds(0));
  }

  void take(const WorkerDied& died) {
    if (has_ended_.at(died.worker)) return;
    end(died.worker, /*has_finished=*/false);
    const WorkerStatus& status = watchdog_.status(died.worker);
    const int signal = WIFSIGNALED(died.wait_status) ? WTERMSIG(died.wait_status) : 0;
    const bool is_crash = signal == 0 || signal == SIGSEGV || signal == SIGABRT ||
                          signal == SIGILL || signal == SIGFPE || signal == SIGBUS;
    Cause cause{is_crash ? Kind::crashed : Kind::killed, {died.worker}, status.phase_info.step};
    if (died.for_memory) cause.kind = Kind::no_memory;
    cause.symptom = fmt::format("the worker {} while it was {}",
                                died.for_memory ? "was killed by the kernel for lack of memory"
                                                : describe_end(died.wait_status),
                                describe(status, names_));
    std::string hint = signal == SIGBUS ? "an input file may have been cut short while in use" : "";
    if (died.for_memory) hint = "set --memory-limit, lower --batch-size, or free some memory";
    Failure failure = is_crash && signal != SIGBUS ? Failure::internal : Failure::device;
    if (signal == 0 && has_user_code_) failure = Failure::user;
    if (died.for_memory) failure = Failure::memory;
    suspect(blame(failure, cause, hint), signal == SIGABRT ? kWaitForCause / 2 : Seconds(0));
  }

  void look_for_lost_tasks() {
    for (const RankInfo& info : topology_.ranks) {
      if (!group_.is_lost(info.task) || !needs(info.task)) continue;
      Cause cause{.kind = Kind::host, .step = latest_step()};
      cause.symptom = group_.absence(info.task).reason;
      suspect({Error(Failure::device, "{} ({}) was lost {}: {}",
                     group_.context().cluster.task_name(info.task), topology_.hosts[info.host].name,
                     when(cause.step), cause.symptom),
               cause},
              Seconds(0));
      return;
    }
  }

  // A task whose workers have finished may still have a file to send.
  bool needs(int task) const {
    for (int worker = 0; worker < std::ssize(names_); ++worker) {
      const bool has_worked = watchdog_.status(worker).phase_info.step > 0;
      if (topology_.ranks[worker].task == task && (!has_ended_[worker] || has_worked)) return true;
    }
    return false;
  }

  Fault raise(const Alarm& alarm) const {
    Cause cause{.workers = alarm.culprits, .symptom = alarm.message};
    cause.step = alarm.culprits.empty() ? latest_step()
                                        : watchdog_.status(alarm.culprits[0]).phase_info.step;
    if (alarm.kind == Alarm::Kind::mismatch) {
      cause.kind = Kind::mismatch;
      return blame(has_user_code_ ? Failure::user : Failure::internal, cause,
                   "every worker must make the same calls in the same order");
    }
    cause.kind = alarm.kind == Alarm::Kind::link ? Kind::link : Kind::stuck;
    if (alarm.kind == Alarm::Kind::frozen) {
      cause.kind = watchdog_.status(alarm.culprits[0]).is_stopped ? Kind::killed : Kind::frozen;
    }
    return blame(Failure::device, cause,
                 group_.context().deadlines.timeout ? "if it was only slow, raise --timeout" : "");
  }

  int64_t latest_step() const {
    int64_t step = 0;
    for (int worker = 0; worker < std::ssize(names_); ++worker) {
      step = std::max(step, watchdog_.status(worker).phase_info.step);
    }
    return step;
  }

  std::string when(int64_t step) const {
    if (in_link_test_) return "in the link test";
    return step == 0 ? "at start-up" : fmt::format("in step {}", step);
  }

  Fault blame(Failure failure, Cause cause, const std::string& hint) const {
    cause.in_link_test = in_link_test_;
    const auto who = [&](int worker) {
      const RankInfo& info = topology_.ranks[worker];
      return fmt::format("{} on {} (process {})", info.device.name(),
                         topology_.hosts[info.host].name, watchdog_.status(worker).process);
    };
    std::string subject = cause.workers.empty() ? "" : who(cause.workers[0]) + ", ";
    if (cause.kind == Kind::link && cause.workers.size() == 2) {
      subject = fmt::format("between {} and {}, ", who(cause.workers[0]), who(cause.workers[1]));
    }
    if (!cause.workers.empty() || cause.kind != Kind::error) subject += when(cause.step) + ": ";
    return {Error(failure, "{}{}", subject, cause.symptom).with_hint(hint), cause};
  }

  // Notes a possible cause. The shorter the time to wait for a better one, the more likely this one
  // is.
  void suspect(Fault fault, Seconds patience) {
    if (suspect_ && patience >= patience_) return;
    suspect_ = std::move(fault);
    patience_ = patience;
    fault_time_ = now() + patience;
  }

  [[noreturn]] void throw_fault() const {
    if (const std::optional<Alarm> mismatch = watchdog_.find_mismatch()) throw raise(*mismatch);
    throw Fault(*suspect_);
  }

  WorkerGroup& group_;
  AttemptDelegate& client_;
  bool has_user_code_;
  const Topology& topology_;
  std::vector<std::string> names_;
  Watchdog watchdog_;
  std::vector<bool> has_ended_;
  int ready_ = 0;
  bool in_link_test_ = false;
  std::map<std::string, std::string> table_;
  std::map<std::string, std::vector<int>> askers_;

  int64_t progress_ = 0;
  DiskWatch disk_{group_.agent(), "saving"};
  Seconds next_inquiry_ = kFirstInquiry;
  std::optional<Fault> suspect_;
  Seconds patience_{0};
  Seconds fault_time_{0};
};

}  // namespace

void run_attempt(WorkerGroup& group, const Job& job, const std::vector<std::string>& environment,
                 AttemptDelegate& client, const CheckpointPtr& from) {
  group.start(job, environment, from);
  Attempt(group, job, client).run();
}

}  // namespace abreast::engine
