#include "agent/ranks/rank_group.h"

#include <sys/wait.h>

#include <csignal>
#include <numeric>
#include <thread>

#include "base/text.h"

namespace abreast::engine {
namespace {

using namespace std::chrono_literals;

// A job is ended only if the logs show a fault, and no rank has moved for this long.
constexpr Seconds kPatience{10};
constexpr Seconds kFirstWarning{20};

std::vector<int> local_ranks(const RankLayout& layout) {
  std::vector<int> ranks(layout.local_size);
  std::iota(ranks.begin(), ranks.end(), layout.rank(0));
  return ranks;
}

// 0 if it was none.
int fatal_signal(int status) {
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

// The others fail too, when they lose the first. Gloo aborts on a message that it did not expect.
std::pair<bool, double> order_of_failure(RankProcess& rank) {
  const int status = rank.status().value_or(0);
  const bool is_own = status != 0 && fatal_signal(status) != SIGABRT;
  return {!is_own && !rank.raised_at(), rank.raised_at().value_or(0)};
}

}  // namespace

RankGroup::RankGroup(const RankLayout& layout, std::optional<Seconds> timeout, Console& console)
    : layout_(layout), timeout_(timeout), console_(console), log_(local_ranks(layout)) {}

bool RankGroup::read() {
  bool has_moved = false;
  for (RankProcess& rank : ranks_) has_moved |= rank.read(log_);
  return has_moved;
}

std::optional<RankGroup::Fault> RankGroup::check() {
  const bool has_failed =
      std::ranges::any_of(ranks_, [](RankProcess& rank) { return rank.status().value_or(0) != 0; });
  const Seconds now = clock_.now();
  if (read()) last_movement_ = now;
  if (has_failed) return find_failure();
  if (std::exchange(calls_, log_.size()) != log_.size() || calls_ == 0) {
    if (calls_ > 0 && !first_call_) first_call_ = now;
    last_progress_ = now;
    next_warning_ = kFirstWarning;
  }
  for (RankProcess& rank : ranks_) {
    if (now - last_progress_ > kPatience && rank.is_running() && rank.is_frozen())
      return Fault{fmt::format("rank {} (process {}) is frozen at {}{}", rank.rank(), rank.pid(),
                               rank.line(), stacks())};
  }
  return explain_stall(now - last_progress_);
}

// The rank that caused it may still be on its way out.
std::optional<RankGroup::Fault> RankGroup::find_failure() {
  for (const Seconds start = clock_.now(); !has_ended() && clock_.now() - start < 1s;)
    std::this_thread::sleep_for(20ms);
  read();
  std::vector<RankProcess*> failed;
  for (RankProcess& rank : ranks_) {
    if (rank.status().value_or(0) != 0 || rank.raised_at()) failed.push_back(&rank);
  }
  RankProcess& first = **std::ranges::min_element(
      failed, {}, [](RankProcess* rank) { return order_of_failure(*rank); });
  const int status = first.status().value_or(0);
  // One that fails within a collective may have been let down by another.
  if (log_.is_in_call(first.rank()) &&
      (fatal_signal(status) == 0 || fatal_signal(status) == SIGABRT)) {
    if (const std::optional<std::string> cause = log_.mismatch(/*has_failed=*/true))
      return Fault{*cause + stacks(), /*would_repeat=*/true};
    for (RankProcess& rank : ranks_) {
      const bool has_left =
          rank.status() == 0 || (rank.is_running() && !log_.is_in_call(rank.rank()));
      if (const auto cause = has_left ? log_.left_early(rank.rank()) : std::nullopt)
        return Fault{*cause + stacks(), /*would_repeat=*/rank.status() == 0};
    }
  }
  return Fault{fmt::format("rank {} (process {}) {}{}", first.rank(), first.pid(),
                           first.raised_at() ? "raised an exception" : describe_end(status),
                           first.line().empty() ? "" : " at " + first.line())};
}

std::optional<RankGroup::Fault> RankGroup::explain_stall(Seconds length) {
  if (length < std::min(kPatience, timeout_.value_or(kPatience))) return std::nullopt;
  const bool is_still = clock_.now() - last_movement_ >= std::min(kPatience, length);
  std::optional<std::string> cause = log_.mismatch(/*has_failed=*/false);
  std::map<int, std::string> lines;
  for (RankProcess& rank : ranks_) {
    if (rank.is_running()) lines[rank.rank()] = rank.line();
    if (!cause && !rank.is_running()) cause = log_.left_early(rank.rank());
  }
  if (cause && is_still) return Fault{*cause + stacks(), /*would_repeat=*/true};
  const bool is_over = timeout_ && length >= *timeout_;
  if (length < next_warning_ && !is_over) return std::nullopt;
  if (!cause) cause = log_.holdup(lines);
  const bool any_waits =
      std::ranges::any_of(lines, [&](const auto& entry) { return log_.is_in_call(entry.first); });
  if (!cause && !any_waits) return std::nullopt;
  const std::string message =
      fmt::format("no collective has ended for {}: {}{}", format_seconds(length.count()),
                  cause.value_or("all ranks on this host have made the same calls"), stacks());
  if (is_over) return Fault{message};
  next_warning_ *= 2;
  console_.say("warning: " + message);
  return std::nullopt;
}

std::string RankGroup::stacks() {
  for (RankProcess& rank : ranks_) rank.ask_for_stack();
  std::this_thread::sleep_for(300ms);
  std::string text;
  for (RankProcess& rank : ranks_) {
    const std::string state =
        rank.is_running() ? "is at " + rank.line() : describe_end(*rank.status());
    text += fmt::format("\n  rank {} {}{}", rank.rank(), state, rank.stack());
  }
  return text;
}

bool RankGroup::has_ended() {
  return std::ranges::none_of(ranks_, &RankProcess::is_running);
}

std::optional<std::string> RankGroup::backend() const {
  const auto joined = std::ranges::find_if(
      ranks_, [](const RankProcess& rank) { return rank.backend().has_value(); });
  return joined == ranks_.end() ? std::nullopt : joined->backend();
}

void RankGroup::signal(int number) {
  for (RankProcess& rank : ranks_) rank.signal(number);
}

void RankGroup::end(Seconds grace) {
  for (const int number : {SIGTERM, SIGKILL}) {
    signal(number);
    signal(SIGCONT);
    for (const Seconds start = clock_.now(); !has_ended() && clock_.now() - start < grace; read())
      std::this_thread::sleep_for(20ms);
  }
}

std::string RankGroup::summary() const {
  const std::map<int, CallLog::Delay>& delays = log_.delays();
  if (delays.empty() || !first_call_) return "";
  std::string text = "rank   the others waited for it\n";
  for (const int rank : local_ranks(layout_))
    text += fmt::format("{:<6} {}\n", rank,
                        format_seconds(delays.contains(rank) ? delays.at(rank).seconds : 0));
  const auto& [slowest, delay] =
      *std::ranges::max_element(delays, {}, [](const auto& entry) { return entry.second.seconds; });
  const double share =
      std::min(1.0, delay.seconds / std::max((last_progress_ - *first_call_).count(), 1e-3));
  if (share < 0.1) return text + "verdict: no rank held the others up for a tenth of the time";
  const auto& where =
      *std::ranges::max_element(delay.by_line, {}, [](const auto& entry) { return entry.second; });
  return text +
         fmt::format("verdict: the others waited for rank {} for {:.0f}% of the time, mostly in {}",
                     slowest, 100 * share, where.first);
}

}  // namespace abreast::engine
