#include "supervisor/attempt.h"

#include <sys/wait.h>

#include <algorithm>
#include <map>

#include "base/overloaded.h"
#include "base/text.h"
#include "health/watchdog.h"

namespace abreast {
namespace {

using Kind = Cause::Kind;

// A transport's error, or a crash inside one, may come before the news of what caused it.
constexpr Seconds kWaitForCause{0.5};

class Attempt {
 public:
  Attempt(Fleet& fleet, const Job& job, Client& client)
      : fleet_(fleet),
        client_(client),
        has_own_code_(job.has_own_code),
        roster_(job.roster),
        names_(roster_.names()),
        watchdog_(names_, fleet.station().deadlines, now()),
        has_ended_(names_.size()) {}

  void run() {
    for (Client::Status status;;) {
      for (News& news : fleet_.turn(status.descriptor)) std::visit([&](auto& n) { take(n); }, news);
      look_for_lost_tasks();
      if (const std::optional<Alarm> alarm = watchdog_.check()) suspect(raise(*alarm), Seconds(0));
      if (suspect_ && now() >= verdict_time_) convict();
      if (suspect_ || in_link_test_) continue;

      status = client_.attend();
      const bool have_finished = std::ranges::count(has_ended_, false) == 0;
      if (status.gives_up || (have_finished && !status.is_busy)) return;
      follow_progress(status.progress + fleet_.traffic(), have_finished);
    }
  }

 private:
  Seconds now() const { return fleet_.waiting().now(); }

  // Of files on their way. Once the workers have finished, the watchdog has nobody to watch.
  void follow_progress(int64_t progress, bool have_finished) {
    const bool has_moved = std::exchange(progress_, progress) != progress;
    if (has_moved) watchdog_.note_progress(now());
    if (has_moved || !have_finished) last_progress_ = now();
    if (now() - last_progress_ < fleet_.station().deadlines.stall()) return;
    throw Error(Failure::device, "saving on {} has made no progress for {}", roster_.hosts[0].name,
                format_seconds((now() - last_progress_).count()))
        .with_hint("see whether that disk works; if it is only slow, raise --timeout");
  }

  void take(Sampled& sampled) {
    watchdog_.observe(sampled.worker, std::move(sampled.vitals), now());
  }

  void take(Said& said) {
    const int worker = said.worker;
    std::visit(Overloaded{[&](Ready&) { take_ready(); }, [&](Entry& entry) { publish(entry); },
                          [&](EntryWanted& wanted) { look_up(worker, wanted.key); },
                          [&](Failed& failed) { take_failure(worker, failed); },
                          [&](Finished&) { end(worker, /*has_finished=*/true); },
                          [&](auto&) { pass_on(said); }},
               said.message);
  }

  void pass_on(Said& said) {
    // Only a worker that is past the test says anything else, and worker 0's word may come later.
    in_link_test_ = false;
    watchdog_.set_stall_deadline(std::nullopt);
    client_.take(said.worker, std::move(said.message));
  }

  void take_ready() {
    if (++ready_ < std::ssize(names_) || suspect_) return;
    client_.before_link_test();
    in_link_test_ = true;
    watchdog_.set_stall_deadline(fleet_.station().deadlines.link_test(roster_.has_gpus()));
    watchdog_.note_progress(now());
    for (int worker = 0; worker < ready_; ++worker) fleet_.tell(worker, TestLinks{});
  }

  void publish(const Entry& entry) {
    table_[entry.key] = entry.value;
    for (const int worker : std::exchange(askers_[entry.key], {})) fleet_.tell(worker, entry);
  }

  void look_up(int worker, const std::string& key) {
    const auto found = table_.find(key);
    found == table_.end() ? askers_[key].push_back(worker)
                          : fleet_.tell(worker, Entry{key, found->second});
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
      const Doing& doing = watchdog_.vitals(worker).doing;
      const bool is_exchange = doing.phase == Phase::communication && !doing.call.is_collective();
      const int other_end = is_exchange ? doing.call.peer : failed.other_end;
      cause.kind = Kind::link;
      cause.workers = other_end < 0 ? std::vector{worker} : std::vector{worker, other_end};
    }
    suspect(blame(failed.failure, cause, failed.hint),
            failed.caused_by_peer ? kWaitForCause : Seconds(0));
  }

  void take(const Died& died) {
    if (has_ended_.at(died.worker)) return;
    end(died.worker, /*has_finished=*/false);
    const Vitals& vitals = watchdog_.vitals(died.worker);
    const int signal = WIFSIGNALED(died.wait_status) ? WTERMSIG(died.wait_status) : 0;
    const bool is_crash = signal == 0 || signal == SIGSEGV || signal == SIGABRT ||
                          signal == SIGILL || signal == SIGFPE || signal == SIGBUS;
    Cause cause{is_crash ? Kind::crashed : Kind::killed, {died.worker}, vitals.doing.step};
    if (died.for_memory) cause.kind = Kind::no_memory;
    cause.symptom = fmt::format("the worker {} while it was {}",
                                died.for_memory ? "was killed by the kernel for lack of memory"
                                                : describe_end(died.wait_status),
                                describe(vitals, names_));
    std::string hint = signal == SIGBUS ? "an input file may have been cut short while in use" : "";
    if (died.for_memory) hint = "set --memory-limit, lower --batch-size, or free some memory";
    Failure failure = is_crash && signal != SIGBUS ? Failure::internal : Failure::device;
    if (signal == 0 && has_own_code_) failure = Failure::user;
    if (died.for_memory) failure = Failure::memory;
    suspect(blame(failure, cause, hint), signal == SIGABRT ? kWaitForCause / 2 : Seconds(0));
  }

  void look_for_lost_tasks() {
    for (const Post& post : roster_.posts) {
      if (!fleet_.is_lost(post.task) || !needs(post.task)) continue;
      Cause cause{.kind = Kind::host, .step = latest_step()};
      cause.symptom = fleet_.absence(post.task).reason;
      suspect({Error(Failure::device, "{} ({}) was lost {}: {}",
                     fleet_.station().cluster.task_name(post.task), roster_.hosts[post.host].name,
                     when(cause.step), cause.symptom),
               cause},
              Seconds(0));
      return;
    }
  }

  // One whose workers have finished may still owe a file.
  bool needs(int task) const {
    for (int worker = 0; worker < std::ssize(names_); ++worker) {
      const bool has_worked = watchdog_.vitals(worker).doing.step > 0;
      if (roster_.posts[worker].task == task && (!has_ended_[worker] || has_worked)) return true;
    }
    return false;
  }

  Fault raise(const Alarm& alarm) const {
    Cause cause{.workers = alarm.culprits, .symptom = alarm.message};
    cause.step =
        alarm.culprits.empty() ? latest_step() : watchdog_.vitals(alarm.culprits[0]).doing.step;
    if (alarm.kind == Alarm::Kind::mismatch) {
      cause.kind = Kind::mismatch;
      return blame(has_own_code_ ? Failure::user : Failure::internal, cause,
                   "every worker must make the same calls in the same order");
    }
    cause.kind = alarm.kind == Alarm::Kind::link ? Kind::link : Kind::stuck;
    if (alarm.kind == Alarm::Kind::frozen) {
      cause.kind = watchdog_.vitals(alarm.culprits[0]).is_stopped ? Kind::killed : Kind::frozen;
    }
    return blame(Failure::device, cause, "if it was only slow, raise --timeout");
  }

  int64_t latest_step() const {
    int64_t step = 0;
    for (int worker = 0; worker < std::ssize(names_); ++worker) {
      step = std::max(step, watchdog_.vitals(worker).doing.step);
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
      const Post& post = roster_.posts[worker];
      return fmt::format("{} on {} (process {})", post.device.name(), roster_.hosts[post.host].name,
                         watchdog_.vitals(worker).process);
    };
    std::string subject = cause.workers.empty() ? "" : who(cause.workers[0]) + ", ";
    if (cause.kind == Kind::link && cause.workers.size() == 2) {
      subject = fmt::format("between {} and {}, ", who(cause.workers[0]), who(cause.workers[1]));
    }
    if (!cause.workers.empty() || cause.kind != Kind::error) subject += when(cause.step) + ": ";
    return {Error(failure, "{}{}", subject, cause.symptom).with_hint(hint), cause};
  }

  // The less reason there is to wait for a better explanation, the better this one is.
  void suspect(Fault fault, Seconds patience) {
    if (suspect_ && patience >= patience_) return;
    suspect_ = std::move(fault);
    patience_ = patience;
    verdict_time_ = now() + patience;
  }

  [[noreturn]] void convict() const {
    if (const std::optional<Alarm> mismatch = watchdog_.find_mismatch()) throw raise(*mismatch);
    throw Fault(*suspect_);
  }

  Fleet& fleet_;
  Client& client_;
  bool has_own_code_;
  const Roster& roster_;
  std::vector<std::string> names_;
  Watchdog watchdog_;
  std::vector<bool> has_ended_;
  int ready_ = 0;
  bool in_link_test_ = false;
  std::map<std::string, std::string> table_;
  std::map<std::string, std::vector<int>> askers_;

  int64_t progress_ = 0;

  Seconds last_progress_ = now();
  std::optional<Fault> suspect_;
  Seconds patience_{0};
  Seconds verdict_time_{0};
};

}  // namespace

void run_attempt(Fleet& fleet, const Job& job, const std::vector<std::string>& environment,
                 Client& client) {
  fleet.start(job, environment);
  Attempt(fleet, job, client).run();
}

}  // namespace abreast
