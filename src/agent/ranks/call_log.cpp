#include "agent/ranks/call_log.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

namespace abreast::engine {
namespace {

using Call = CallLog::Call;

constexpr size_t kMostKept = 512;

std::string describe(const Call& call) {
  if (call.operation == "backward") return "the backward pass at " + call.line;
  return fmt::format("the {} at {}", call.operation.empty() ? "collective" : call.operation,
                     call.line);
}

// Whether, on earlier rounds, this rank called `missing` between the two calls that it has now
// made in a row.
bool used_to_call(const std::deque<Call>& calls, const Call& instead, const Call& missing) {
  const auto now = std::ranges::find(calls, instead.first, &Call::first);
  if (now == calls.begin()) return false;
  const std::array round{std::prev(now)->line, missing.line, instead.line};
  return missing.line != instead.line &&
         !std::ranges::search(std::ranges::subrange(calls.begin(), now), round, {}, &Call::line)
              .empty();
}

bool has_called(const std::deque<Call>& calls, const Call& call) {
  return std::ranges::any_of(calls, [&](const Call& earlier) {
    return earlier.first < call.first && earlier.line == call.line;
  });
}

// One rank's call with some number.
struct Side {
  int rank;
  const Call* call;
  const std::deque<Call>* history;
};

// Ranks may well make one collective from different lines. So a line shows a fault only if it
// breaks the rank's own habit.
std::optional<std::string> compare(const std::vector<Side>& sides) {
  const auto votes = [&](const Side& side) {
    return std::ranges::count_if(
        sides, [&](const Side& other) { return other.call->operation == side.call->operation; });
  };
  std::optional<std::string> undecided;
  for (const Side& one : sides) {
    for (const Side& other : sides) {
      const bool differ = one.call->operation != other.call->operation;
      const bool is_new_to_all =
          has_called(*one.history, *one.call) && !has_called(*other.history, *other.call);
      if (used_to_call(*one.history, *one.call, *other.call) ||
          (differ &&
           (votes(one) < votes(other) || (votes(one) == votes(other) && is_new_to_all)))) {
        return fmt::format("rank {} skipped {}, which rank {} called, and went on to {}", one.rank,
                           describe(*other.call), other.rank, describe(*one.call));
      }
      if (differ && !undecided) {
        undecided = fmt::format("rank {} called {}, where rank {} called {}", one.rank,
                                describe(*one.call), other.rank, describe(*other.call));
      }
    }
  }
  return undecided;
}

}  // namespace

CallLog::CallLog(std::vector<int> ranks) : ranks_(std::move(ranks)) {
  for (const int rank : ranks_) groups_[""][rank] = {};
}

void CallLog::begin(int rank, const std::string& group, Call call) {
  ++size_;
  Calls& calls = groups_[group][rank];
  if (!calls.empty() && !calls.back().end) calls.back().end = call.first;  // it raised
  if (!calls.empty() && calls.back().first >= call.first) calls.pop_back();
  calls.push_back(std::move(call));
  if (calls.size() > kMostKept) calls.pop_front();
}

void CallLog::end(int rank, const std::string& group, int64_t number, double arrival) {
  ++size_;
  Calls& calls = groups_[group][rank];
  if (calls.empty()) return;
  calls.back().end = number;
  if (number <= calls.back().first) {
    calls.pop_back();                              // as a backward pass under no_sync()
  } else if (group.empty() && calls.size() > 1) {  // the first shows only who started last
    add_arrival(rank, calls.back(), arrival);
  }
}

void CallLog::note_count(int rank, int64_t count) {
  counts_[rank] = count;
}

void CallLog::add_arrival(int rank, const Call& call, double time) {
  std::map<int, double>& times = arrivals_[call.first];
  times[rank] = time;
  if (times.size() == ranks_.size() && times.size() > 1) {
    const auto [last, latest] =
        *std::ranges::max_element(times, {}, &std::pair<const int, double>::second);
    double waited = 0;
    for (const auto& [other, arrival] : times) waited += latest - arrival;
    waited /= static_cast<double>(times.size() - 1);
    delays_[last].seconds += waited;
    delays_[last].by_line[describe(call)] += waited;
    arrivals_.erase(call.first);
  }
  if (arrivals_.size() > kMostKept) arrivals_.erase(arrivals_.begin());
}

bool CallLog::is_in_call(int rank) const {
  return std::ranges::any_of(groups_, [&](const auto& group) {
    const auto calls = group.second.find(rank);
    return calls != group.second.end() && !calls->second.empty() && !calls->second.back().end;
  });
}

// A backward pass may be long, and may begin no collective at all.
int64_t CallLog::count_of(int rank, const std::string& group) const {
  const Calls& calls = groups_.at(group).at(rank);
  const int64_t told = group.empty() && counts_.contains(rank) ? counts_.at(rank) : 0;
  if (calls.empty()) return told;
  const Call& last = calls.back();
  return std::max(told, last.end.value_or(last.first + (last.operation == "backward" ? 0 : 1)));
}

const Call* CallLog::call_at(int rank, const std::string& group, int64_t number,
                             bool has_failed) const {
  const Calls& calls = groups_.at(group).at(rank);
  const auto after = std::ranges::upper_bound(calls, number, {}, &Call::first);
  if (after == calls.begin()) return nullptr;
  const Call& call = *std::prev(after);
  const int64_t end =
      call.end.value_or(std::max(count_of(rank, group), call.first + (has_failed ? 1 : 0)));
  return number < end ? &call : nullptr;
}

std::optional<std::string> CallLog::mismatch_in(const std::string& name, bool has_failed) const {
  const Group& group = groups_.at(name);
  std::set<int64_t> numbers;
  for (const auto& [rank, calls] : group)
    std::ranges::transform(calls, std::inserter(numbers, numbers.end()), &Call::first);
  for (const int64_t number : numbers) {
    std::vector<Side> sides;
    for (const auto& [rank, calls] : group) {
      if (const Call* call = call_at(rank, name, number, has_failed);
          call != nullptr && !call->operation.empty())
        sides.push_back({rank, call, &calls});
    }
    if (std::optional<std::string> found = compare(sides)) return found;
  }
  return std::nullopt;
}

std::optional<std::string> CallLog::mismatch(bool has_failed) const {
  for (const auto& [name, group] : groups_) {
    if (std::optional<std::string> found = mismatch_in(name, has_failed)) return found;
  }
  return std::nullopt;
}

std::optional<std::pair<int, Call>> CallLog::awaited_by(int rank, bool has_failed) const {
  for (const auto& [name, group] : groups_) {
    if (!group.contains(rank)) continue;
    for (const auto& [other, calls] : group) {
      if (const Call* call = call_at(other, name, count_of(rank, name), has_failed);
          call != nullptr && other != rank)
        return std::pair(other, *call);
    }
  }
  return std::nullopt;
}

std::optional<std::string> CallLog::left_early(int rank) const {
  const auto awaited = awaited_by(rank, /*has_failed=*/true);
  if (!awaited) return std::nullopt;
  const Calls& own = groups_.at("").at(rank);
  return fmt::format("rank {} ended without {}, in which rank {} waited for it{}", rank,
                     describe(awaited->second), awaited->first,
                     own.empty() ? "" : "; its last collective was " + describe(own.back()));
}

std::optional<std::string> CallLog::holdup(const std::map<int, std::string>& lines) const {
  for (const auto& [rank, line] : lines) {
    if (const auto awaited = awaited_by(rank, /*has_failed=*/false))
      return fmt::format("rank {} is at {}, and has not reached {}, in which rank {} waits for it",
                         rank, line, describe(awaited->second), awaited->first);
  }
  return std::nullopt;
}

}  // namespace abreast::engine
