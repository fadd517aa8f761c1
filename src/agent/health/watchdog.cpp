#include "agent/health/watchdog.h"

#include <map>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

// Samples from different hosts are up to this much apart in age.
constexpr Seconds kSampleSkew{1};

std::string list_names(const std::vector<int>& workers, const std::vector<std::string>& names) {
  constexpr size_t kMostNamed = 4;
  std::vector<std::string> listed;
  for (size_t i = 0; i < std::min(workers.size(), kMostNamed); ++i) {
    listed.push_back(names[workers[i]]);
  }
  if (workers.size() > kMostNamed) {
    listed.push_back(fmt::format("{} more", workers.size() - kMostNamed));
  }
  return fmt::format("{}", fmt::join(listed, " and "));
}

}  // namespace

Watchdog::Watchdog(std::vector<std::string> names, Deadlines deadlines, Seconds now)
    : names_(std::move(names)),
      deadlines_(deadlines),
      watched_(names_.size(), {.sampled = now}),
      last_progress_(now) {}

void Watchdog::observe(int worker, WorkerStatus status, Seconds now) {
  Watched& watched = watched_.at(worker);
  const bool is_first = watched.status.process == 0;
  // A gap between samples is its host's doing, and says nothing of the worker.
  const Seconds gap = std::min(now - watched.sampled, kSampleSkew / 2);
  const bool has_beaten = is_first || status.heartbeats != watched.status.heartbeats;
  watched.silence = has_beaten ? Seconds(0) : watched.silence + gap;
  watched.willful_silence =
      has_beaten || status.is_starved ? Seconds(0) : watched.willful_silence + gap;
  if (is_first || status.progress != watched.status.progress ||
      status.traffic != watched.status.traffic)
    last_progress_ = now;
  // A long kernel that ends in a collective leaves the host where it was.
  if (status.backlog != watched.status.backlog && watched.status.backlog == Backlog::compute)
    last_progress_ = now;
  watched.status = std::move(status);
  watched.sampled = now;
}

void Watchdog::retire(int worker, bool has_finished) {
  watched_.at(worker).is_running = false;
  watched_.at(worker).has_finished = has_finished;
}

std::vector<int> Watchdog::running() const {
  std::vector<int> workers;
  for (int worker = 0; worker < std::ssize(watched_); ++worker) {
    if (watched_[worker].is_running) workers.push_back(worker);
  }
  return workers;
}

std::vector<int> Watchdog::not_waiting() const {
  std::vector<int> workers = running();
  std::erase_if(workers, [&](int worker) { return status(worker).is_waiting(); });
  return workers;
}

Seconds Watchdog::time_without_progress() const {
  const std::vector<int> workers = running();
  const auto sampled = [&](int worker) { return watched_[worker].sampled; };
  return workers.empty() ? Seconds(0)
                         : sampled(std::ranges::min(workers, {}, sampled)) - last_progress_;
}

std::optional<Alarm> Watchdog::find_frozen() const {
  for (const int worker : running()) {
    const Watched& watched = watched_[worker];
    if (watched.willful_silence < deadlines_.heartbeat() &&
        watched.silence < deadlines_.starvation())
      continue;
    return Alarm{
        Alarm::Kind::frozen,
        {worker},
        fmt::format("the worker is frozen: it has {} for {}, and was {}",
                    watched.status.is_stopped ? "been stopped" : "had no heartbeat",
                    format_seconds(watched.silence.count()), describe(watched.status, names_))};
  }
  return std::nullopt;
}

std::optional<Stall> Watchdog::stall() const {
  Stall stall{time_without_progress(), not_waiting()};
  if (stall.length <= Seconds(0) || stall.workers.empty()) return std::nullopt;
  // Between steps a program may take any time, for as long as no other worker is waiting for it.
  stall.holds_up_others = std::ranges::any_of(
      running(), [&](int worker) { return status(worker).phase_info.phase != Phase::user_code; });
  return stall;
}

std::optional<Alarm> Watchdog::check() const {
  if (std::optional<Alarm> alarm = find_frozen()) return alarm;
  const Seconds stalled = time_without_progress();
  if (stalled <= Seconds(0)) return std::nullopt;
  if (std::optional<Alarm> alarm = find_mismatch()) return alarm;
  if (stalled < kSampleSkew) return std::nullopt;
  if (std::optional<Alarm> alarm = find_deadlock()) return alarm;
  const std::optional<Seconds> given = stall_deadline_ ? stall_deadline_ : deadlines_.timeout;
  if (const std::optional<Stall> slow = stall(); slow && !(given && slow->holds_up_others))
    return std::nullopt;
  double step_seconds = 0;
  for (const int worker : running())
    step_seconds = std::max(step_seconds, status(worker).step_seconds);
  if (stalled < given.value_or(deadlines_.stall(step_seconds))) return std::nullopt;
  return explain_stall(stalled);
}

std::optional<Alarm> Watchdog::find_mismatch() const {
  using Callers = std::vector<std::pair<CommCall, std::vector<int>>>;
  std::map<std::pair<int64_t, uint64_t>, Callers> collectives;
  for (int worker = 0; worker < std::ssize(watched_); ++worker) {
    for (const CommCall& call : status(worker).collectives) {
      Callers& callers = collectives[{call.number, call.group}];
      auto same = std::ranges::find(callers, call, &Callers::value_type::first);
      if (same == callers.end()) same = callers.insert(same, {call, {}});
      same->second.push_back(worker);
    }
  }
  for (auto& [key, callers] : collectives) {
    if (callers.size() == 1) continue;
    std::ranges::stable_sort(callers, {}, [](const auto& entry) { return entry.second.size(); });
    const auto& [odd_call, few] = callers.front();
    const auto& [usual_call, many] = callers.back();
    Alarm alarm{Alarm::Kind::mismatch, few};
    if (few.size() == many.size()) alarm.culprits.push_back(many.front());  // nobody is outvoted
    alarm.message = fmt::format(
        "the workers called different collectives: {} called {}, where {} "
        "called {}",
        list_names(few, names_), describe(odd_call, names_), list_names(many, names_),
        describe(usual_call, names_));
    return alarm;
  }
  return std::nullopt;
}

// Whether `waiter` is in a collective that `laggard`, a member of the same group, has yet to begin.
bool Watchdog::holds_up(int laggard, int waiter) const {
  const PhaseInfo& phase_info = status(waiter).phase_info;
  if (phase_info.phase != Phase::communication || !phase_info.call.is_collective()) return false;
  const std::vector<CommCall>& begun = status(laggard).collectives;
  const auto last =
      std::ranges::find(begun.rbegin(), begun.rend(), phase_info.call.group, &CommCall::group);
  return last != begun.rend() && last->number < phase_info.call.number;
}

// Looks for waits that can never end, however long the deadline is.
std::optional<Alarm> Watchdog::find_deadlock() const {
  for (const int waiter : running()) {
    for (int other = 0; other < std::ssize(watched_); ++other) {
      if (!holds_up(other, waiter)) continue;
      const std::string waits =
          names_[waiter] + " waits for it " + describe(status(waiter), names_);
      if (watched_[other].has_finished) {
        return Alarm{Alarm::Kind::mismatch, {other}, "the worker has finished, while " + waits};
      }
      if (!holds_up(waiter, other)) continue;  // NOLINT(*-suspicious-call-argument): both ways
      return Alarm{Alarm::Kind::mismatch,
                   {other, waiter},
                   fmt::format("the workers called different collectives: {} is {}, while {}",
                               names_[other], describe(status(other), names_), waits)};
    }
  }
  return std::nullopt;
}

Alarm Watchdog::explain_stall(Seconds length) const {
  const std::vector<int> workers = running();
  const std::string time = format_seconds(length.count());
  // Two that wait for each other's transfer hold the others up by no fault of their own.
  const auto peer_of = [&](int worker) {
    const CommCall& call = status(worker).phase_info.call;
    return call.is_collective() ? -1 : call.peer;
  };
  const auto is_last_in_line = [&](int worker) {
    if (peer_of(worker) >= 0 && peer_of(peer_of(worker)) == worker) return false;
    return std::ranges::any_of(workers, [&](int other) { return holds_up(worker, other); }) &&
           std::ranges::none_of(workers, [&](int other) { return holds_up(other, worker); });
  };
  std::vector<int> culprits = not_waiting();
  if (culprits.empty()) {
    std::ranges::copy_if(workers, std::back_inserter(culprits), is_last_in_line);
  }
  if (!culprits.empty()) {
    return {Alarm::Kind::stuck, culprits,
            fmt::format("the worker is alive but stuck: it has been {} for {}",
                        describe(status(culprits.front()), names_), time)};
  }

  // The link test pairs workers by the bits in which their ids differ, lowest first. Later pairs
  // may only be waiting for the members of an earlier one.
  const auto round = [&](int worker) {
    return peer_of(worker) < 0 ? INT32_MAX : peer_of(worker) ^ worker;
  };
  const int first = std::ranges::min(workers, {}, round);
  const CommCall& call = status(first).phase_info.call;
  return {Alarm::Kind::link,
          call.is_collective() ? std::vector<int>() : std::vector{first, call.peer},
          fmt::format("nothing has arrived for {}: {} is {}, and every other worker waits too",
                      time, names_[first], describe(status(first), names_))};
}

}  // namespace abreast::engine
