#include "agent/supervisor/worker_group.h"

#include <algorithm>

#include "base/overloaded.h"
#include "base/socket.h"
#include "base/text.h"

namespace abreast::engine {

WorkerGroup::WorkerGroup(const NodeContext& node, EventLoop& event_loop, Console& console)
    : node_(node), event_loop_(event_loop), console_(console) {
  if (node.cluster.size > 1) listener_.emplace(node.cluster, node.credentials);
}

std::vector<WorkerEvent> WorkerGroup::turn(int also_wake_for) {
  std::vector<pollfd> interests{{.fd = also_wake_for, .events = POLLIN}};
  if (local_workers_) local_workers_->add_interests(interests);
  if (listener_) listener_->add_interests(interests);
  for (const auto& [task, follower] : followers_) interests.push_back(follower.peer.interest());
  event_loop_.wait(interests);

  std::vector<WorkerEvent> events =
      local_workers_ ? local_workers_->collect(event_loop_.now()) : std::vector<WorkerEvent>();
  for (auto& [task, follower] : followers_) {
    for (AgentMessage& message : follower.peer.pump(event_loop_.now())) {
      take(follower, std::move(message), events);
    }
    if (!follower.peer.loss()) continue;
    absences_[task] = {follower.leaving_signal != 0
                           ? "it was stopped by " + signal_name(follower.leaving_signal)
                           : *follower.peer.loss()};
  }
  std::erase_if(followers_, [](const auto& entry) { return entry.second.peer.loss().has_value(); });
  if (listener_) accept_connections();
  return events;
}

void WorkerGroup::accept_connections() {
  constexpr size_t kMostShown = 100;
  auto [arrivals, refusals] =
      listener_->update(event_loop_.now(), [&](int task) { return followers_.contains(task); });
  for (auto& [task, stream] : arrivals) {
    const std::string address = own_end(stream.descriptor()).host;
    Peer peer(std::move(stream), event_loop_.now(), node_.deadlines.silence());
    followers_.emplace(task, Follower{std::move(peer), address});
  }
  for (const auto& [task, message, is_near_miss] : refusals) {
    if (refusals_shown_.size() < kMostShown && refusals_shown_.insert(message).second) {
      console_.say("warning: " + message);
    }
    if (task >= node_.cluster.size || followers_.contains(task)) continue;
    if (Absence& absence = absences_[task]; !absence.near_miss) {
      absence = {message, is_near_miss ? std::optional(event_loop_.now()) : std::nullopt};
    }
  }
}

void WorkerGroup::take(Follower& follower, AgentMessage message, std::vector<WorkerEvent>& events) {
  const bool is_working = follower.state == Follower::State::working;
  const auto pass_on = [&](WorkerEvent& item) {
    if (!is_working) return;
    auto* said = std::get_if<MessageReceived>(&item);
    auto* saved = said != nullptr ? std::get_if<Saved>(&said->message) : nullptr;
    if (saved != nullptr && saved->problem.empty()) saved->problem = follower.staging_problem;
    events.push_back(std::move(item));
  };
  const auto store = [&](const Chunk& chunk) {
    try {
      if (is_working) write_at(follower.staging_file, chunk.offset, chunk.bytes, "it on the chief");
    } catch (const Error& error) {
      follower.staging_problem = error.what();
    }
  };
  std::visit(
      Overloaded{[&](NodeResources& resources) { follower.resources = std::move(resources); },
                 pass_on, [&](Chunk& chunk) { store(chunk); },
                 [&](Leaving& leaving) { follower.leaving_signal = leaving.signal; },
                 [&](Halted& halted) {
                   follower.state = Follower::State::idle;
                   std::ranges::copy(halted.survivors, std::back_inserter(survivors_));
                 },
                 [](auto&) {}},
      message);
}

void WorkerGroup::finish(BackgroundTask background, const std::string& what) {
  int64_t ticks = -1;
  for (Seconds last{0}; !background.is_done(); turn(background.descriptor())) {
    if (std::exchange(ticks, background.ticks()) != background.ticks()) last = event_loop_.now();
    if (const Seconds idle = event_loop_.now() - last; idle >= node_.deadlines.stall()) {
      throw Error(Failure::device, "{} on {} has made no progress for {}", what,
                  node_.resources.host_name, format_seconds(idle.count()))
          .with_hint("see whether that disk works; if it is only slow, raise --timeout");
    }
  }
  background.finish();
}

bool WorkerGroup::is_present(int task) const {
  const auto found = followers_.find(task);
  return task == 0 || (found != followers_.end() && found->second.resources &&
                       found->second.leaving_signal == 0);
}

WorkerGroup::Absence WorkerGroup::absence(int task) const {
  const auto found = absences_.find(task);
  return found == absences_.end() ? Absence() : found->second;
}

std::map<int, NodeResources> WorkerGroup::nodes() const {
  std::map<int, NodeResources> nodes{{0, node_.resources}};
  std::string& ours = nodes[0].address;
  for (const auto& [task, follower] : followers_) {
    if (!is_present(task)) continue;
    nodes[task] = *follower.resources;
    if (is_loopback(ours) && !is_loopback(follower.our_address)) ours = follower.our_address;
  }
  // A task beside the chief may have come over loopback, which other hosts cannot.
  for (auto& [task, resources] : nodes) {
    if (is_loopback(resources.address)) resources.address = ours;
  }
  return nodes;
}

void WorkerGroup::start(const Job& job, const std::vector<std::string>& environment) {
  has_started_ = true;
  ranks_ = job.attempt.topology.ranks;
  for (auto& [task, follower] : followers_) {
    if (std::ranges::count(ranks_, task, &RankInfo::task) == 0) continue;
    follower.state = Follower::State::working;
    if (job.resumes()) {
      follower.peer.send_file(job.files.checkpoint.descriptor, Start{job, environment});
    } else {
      follower.peer.send(Start{job, environment});
    }
  }
  local_workers_.emplace(node_.worker_spec, 0, job, environment);
}

bool WorkerGroup::is_lost(int task) const {
  const auto found = followers_.find(task);
  return task != 0 && (found == followers_.end() || found->second.state == Follower::State::idle);
}

bool WorkerGroup::has_leaver() const {
  return std::ranges::any_of(followers_, [](const auto& entry) {
    return entry.second.leaving_signal != 0 && entry.second.state == Follower::State::working;
  });
}

void WorkerGroup::tell(int worker, const SupervisorMessage& order) {
  const int task = ranks_.at(worker).task;
  if (task == 0) {
    local_workers_->tell(worker, order);
    return;
  }
  if (!is_lost(task)) followers_.at(task).peer.send(Tell{worker, order});
}

void WorkerGroup::give_staging_file(int worker, int descriptor) {
  const int task = ranks_.at(worker).task;
  if (task == 0) {
    tell(worker, StagingFile{shared_path(descriptor)});
    return;
  }
  if (is_lost(task)) return;
  Follower& follower = followers_.at(task);
  follower.staging_file = descriptor;
  follower.staging_problem.clear();
  follower.peer.send(OpenStagingFile{worker});
}

int64_t WorkerGroup::traffic() const {
  int64_t chunks = 0;
  for (const auto& [task, follower] : followers_) chunks += follower.peer.chunks();
  return chunks;
}

std::vector<int> WorkerGroup::halt() {
  std::optional<LocalWorkerGroup> local_workers = std::exchange(local_workers_, std::nullopt);
  if (local_workers) local_workers->kill();
  for (auto& [task, follower] : followers_) {
    if (follower.state != Follower::State::working) continue;
    follower.state = Follower::State::halting;
    follower.peer.cancel_file();
    follower.peer.send(Halt{});
  }
  // A follower keeps the same deadline for its workers, or falls silent.
  const auto is_halting = [](const auto& entry) {
    return entry.second.state == Follower::State::halting;
  };
  const Seconds end = event_loop_.now() + node_.deadlines.death();
  while ((local_workers && !local_workers->survivors().empty() && event_loop_.now() < end) ||
         std::ranges::any_of(followers_, is_halting)) {
    turn();
  }
  if (local_workers) std::ranges::copy(local_workers->survivors(), std::back_inserter(survivors_));
  return std::exchange(survivors_, {});
}

// It waits for them to hang up, because closing a socket with unread bytes in it could discard the
// result. Tasks that are still on their way get a moment to hear why the job never began.
void WorkerGroup::dismiss(const JobResult& result) {
  halt();
  std::set<int> untold;
  for (int task = 1; !has_started_ && task < node_.cluster.size; ++task) {
    if (!absences_.contains(task)) untold.insert(task);
  }
  for (const Seconds end = event_loop_.now() + Seconds(3);
       (!followers_.empty() || !untold.empty()) && event_loop_.now() < end; turn()) {
    for (auto& [task, follower] : followers_) {
      if (!std::exchange(follower.has_result, true)) follower.peer.send(result);
      untold.erase(task);
    }
  }
}

}  // namespace abreast::engine
