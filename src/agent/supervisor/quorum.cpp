#include "agent/supervisor/quorum.h"

#include <algorithm>

#include "base/text.h"

namespace abreast::engine {
namespace {

// After turning away what looks like one of our own, in case it was not.
constexpr Seconds kWaitForTheRightOne{5};

std::string list_tasks(const WorkerGroup& group, const std::vector<int>& tasks) {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string> parts;
  for (const int task : std::span(tasks).first(std::min(tasks.size(), kMostNamed))) {
    const std::string reason = group.absence(task).reason;
    parts.push_back(group.node().cluster.task_name(task) +
                    (reason.empty() ? "" : " [" + reason + "]"));
  }
  if (tasks.size() > kMostNamed) parts.push_back(fmt::format("{} more", tasks.size() - kMostNamed));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

Quorum::Quorum(WorkerGroup& group, Console& console, std::optional<int> least_hosts)
    : group_(group), console_(console), least_hosts_(least_hosts) {}

std::vector<int> Quorum::missing() const {
  std::vector<int> tasks;
  for (int task = 1; task < group_.node().cluster.size; ++task) {
    if (!group_.is_present(task) && !given_up_.contains(task)) tasks.push_back(task);
  }
  return tasks;
}

bool Quorum::has_newcomer() const {
  return std::ranges::any_of(given_up_, [&](int task) { return group_.is_present(task); });
}

int Quorum::hosts_present() const {
  std::set<std::string> hosts;
  for (const auto& [task, resources] : group_.nodes()) {
    hosts.insert(group_.node().cluster.tasks_share_hosts ? resources.kernel + resources.sandbox
                                                         : std::to_string(task));
  }
  return static_cast<int>(hosts.size());
}

void Quorum::refuse_near_misses(bool is_out_of_time) const {
  for (const int task : missing()) {
    const auto [reason, since] = group_.absence(task);
    if (!since || (!is_out_of_time && group_.event_loop().now() - *since < kWaitForTheRightOne))
      continue;
    throw bad_input("{}", reason).with_hint("give every host the same files and the same options");
  }
}

std::vector<Event> Quorum::gather() {
  EventLoop& event_loop = group_.event_loop();
  const Deadlines& deadlines = group_.node().deadlines;
  const Seconds allowed = is_first_ ? deadlines.first_arrival() : deadlines.return_of_host();
  const Seconds end = event_loop.now() + allowed;
  for (Seconds next_word = event_loop.now() + Seconds(1); !missing().empty(); group_.turn()) {
    event_loop.throw_if_interrupted();
    if (is_first_) refuse_near_misses(event_loop.now() >= end);
    if (event_loop.now() >= end) break;
    if (event_loop.now() < next_word) continue;
    console_.say(fmt::format("waiting up to {} for {}",
                             format_seconds((end - event_loop.now()).count()),
                             list_tasks(group_, missing())));
    next_word = event_loop.now() + Seconds(15);
  }
  std::erase_if(given_up_, [&](int task) { return group_.is_present(task); });

  const std::vector<int> absent = missing();
  const bool needs_all = std::exchange(is_first_, false) && !least_hosts_;
  const bool has_enough = hosts_present() >= least_hosts_.value_or(1);
  if (absent.empty() && !has_enough) {
    throw bad_input("--min-hosts is {}, but the job has only {}", *least_hosts_, hosts_present());
  }
  if (absent.empty()) return {};
  const std::string problem = fmt::format("{} did not come within {}", list_tasks(group_, absent),
                                          format_seconds(allowed.count()));
  if (needs_all) {
    throw Error(Failure::device, "{}", problem)
        .with_hint(
            "see whether it has started, and its own log; raise --wait-for-hosts, or allow "
            "fewer hosts with --min-hosts");
  }
  if (!has_enough) {
    throw Error(Failure::device, "{}, which leaves fewer than --min-hosts {}", problem,
                *least_hosts_);
  }
  given_up_.insert(absent.begin(), absent.end());
  return {{"dropped", "", 0, problem + "; going on without"}};
}

}  // namespace abreast::engine
