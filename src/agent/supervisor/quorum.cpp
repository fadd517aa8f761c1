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
    parts.push_back(group.context().cluster.task_name(task) +
                    (reason.empty() ? "" : " [" + reason + "]"));
  }
  if (tasks.size() > kMostNamed) parts.push_back(fmt::format("{} more", tasks.size() - kMostNamed));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

Quorum::Quorum(WorkerGroup& group, Settings settings)
    : group_(group),
      agent_(group.agent()),
      settings_(settings),
      rivals_(agent_.context.credentials.key),
      first_chief_(agent_.context.credentials.key) {
  if (agent_.rank() == 0) return;
  for (const Endpoint& endpoint : agent_.context.cluster.coordinator) {
    rivals_.add(endpoint);
    first_chief_.add(endpoint);
  }
}

std::vector<int> Quorum::missing() const {
  const View& view = agent_.view;
  std::vector<int> tasks;
  for (int task = 0; task < agent_.context.cluster.capacity(); ++task) {
    // A task that was pre-empted is no member, but a pinned plan needs it back.
    const bool needs_founders = view.number == 0 || (settings_.needs_all_devices && !has_shrunk_);
    const bool is_expected =
        view.members.contains(task) || (needs_founders && task < agent_.context.cluster.size);
    if (is_expected && !group_.is_present(task)) tasks.push_back(task);
  }
  return tasks;
}

bool Quorum::has_majority() const {
  std::set<int> present;
  for (int task = 0; task < agent_.context.cluster.capacity(); ++task) {
    if (group_.is_present(task)) present.insert(task);
  }
  return agent_.view.is_majority(present);
}

bool Quorum::has_newcomer() const {
  for (int task = 0; task < agent_.context.cluster.capacity(); ++task) {
    if (group_.is_present(task) && !agent_.view.members.contains(task)) return true;
  }
  return false;
}

// Rank 0 knows of no other task when it starts again, so the chief must call on it.
void Quorum::call_others(bool is_established) {
  group_.set_established(is_established);
  for (const Endpoint& endpoint : group_.take_rivals()) rivals_.add(endpoint);
  if (!agent_.listener) return;
  const Seconds now = agent_.event_loop.now();
  if (is_established) {
    if (!group_.is_present(0)) first_chief_.update(now, agent_.hello(/*is_established=*/true));
    return;
  }
  for (const auto& [task, endpoint] : agent_.view.members) {
    if (task != agent_.rank()) rivals_.add(endpoint);
  }
  if (std::optional<Welcome> welcome = rivals_.update(now, agent_.hello()))
    throw Deposed(std::move(welcome));
}

void Quorum::update() {
  call_others(/*is_established=*/true);
}

int Quorum::hosts_present() const {
  std::set<std::string> hosts;
  for (const auto& [task, resources] : group_.nodes()) {
    hosts.insert(agent_.context.cluster.tasks_share_hosts ? resources.kernel + resources.sandbox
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

// A host that comes back later is taken up then, so the job need not wait long if it can go on.
Seconds Quorum::patience() const {
  const Deadlines& deadlines = agent_.context.deadlines;
  if (agent_.view.number == 0) return deadlines.first_arrival();
  const bool can_go_on = has_majority() && !settings_.needs_all_devices &&
                         hosts_present() >= settings_.least_hosts.value_or(1);
  return can_go_on ? deadlines.return_of_spare_host() : deadlines.return_of_host();
}

std::vector<Event> Quorum::gather() {
  EventLoop& event_loop = agent_.event_loop;
  const Seconds start = event_loop.now();
  for (Seconds next_word = start + Seconds(1);; group_.turn()) {
    event_loop.throw_if_interrupted();
    // The caller must let go of --out, which the majority's chief may share.
    if (has_gathered_ && !has_majority()) throw Deposed();
    call_others(agent_.view.number > 0 && has_majority());
    const Seconds left = start + patience() - event_loop.now();
    if (agent_.view.number == 0) refuse_near_misses(left <= Seconds(0));
    if (left <= Seconds(0) || (missing().empty() && has_majority())) return conclude(patience());
    if (event_loop.now() < next_word) continue;
    agent_.console.say(fmt::format("waiting up to {} for {}", format_seconds(left.count()),
                                   list_tasks(group_, missing())));
    next_word = event_loop.now() + Seconds(15);
  }
}

std::vector<Event> Quorum::conclude(Seconds waited) {
  const std::vector<int> absent = missing();
  const std::optional<int>& least = settings_.least_hosts;
  const bool is_first = agent_.view.number == 0;
  const bool has_enough = hosts_present() >= least.value_or(1);
  const std::string problem = fmt::format("{} did not come within {}", list_tasks(group_, absent),
                                          format_seconds(waited.count()));
  if (!has_majority()) {
    throw Error(Failure::device, "{}, and the hosts that are left have no majority", problem)
        .with_hint("the others may be training on their own; if not, run the same commands again");
  }
  if (absent.empty() && !has_enough) {
    throw Error(is_first ? Failure::input : Failure::device,
                "--min-hosts is {}, but the job has only {}", *least, hosts_present());
  }
  if (!absent.empty() && is_first && !least) {
    throw Error(Failure::device, "{}", problem)
        .with_hint(
            "see whether it has started, and its own log; raise --wait-for-hosts, or allow "
            "fewer hosts with --min-hosts");
  }
  if (!has_enough)
    throw Error(Failure::device, "{}, which leaves fewer than --min-hosts {}", problem, *least);
  has_gathered_ = true;
  has_shrunk_ |= !absent.empty();
  agent_.view.propose(group_.endpoints(), agent_.rank());
  group_.set_established(true);
  group_.publish_view();
  if (absent.empty()) return {};
  return {{"dropped", "", 0, problem + "; going on without"}};
}

}  // namespace abreast::engine
