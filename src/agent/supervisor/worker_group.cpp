#include "agent/supervisor/worker_group.h"

#include <algorithm>

#include "agent/supervisor/disk_watch.h"
#include "base/overloaded.h"
#include "base/socket.h"
#include "base/text.h"

namespace abreast::engine {

std::vector<WorkerEvent> WorkerGroup::turn(int also_wake_for) {
  std::vector<pollfd> interests{{.fd = also_wake_for, .events = POLLIN}};
  agent_.workers.add_interests(interests);
  if (agent_.listener) agent_.listener->add_interests(interests);
  for (const auto& [task, follower] : followers_) interests.push_back(follower.peer.interest());
  event_loop().wait(interests);

  const Seconds now = event_loop().now();
  std::vector<WorkerEvent> events = agent_.workers.collect(now);
  for (auto& [task, follower] : followers_) {
    const int64_t chunks = follower.peer.chunks();
    for (AgentMessage& message : follower.peer.pump(now))
      take(task, follower, std::move(message), events);
    if (!follower.is_backing_up) traffic_ += follower.peer.chunks() - chunks;
    if (!follower.peer.loss()) continue;
    absences_[task] = {follower.leaving_signal != 0
                           ? "it was stopped by " + signal_name(follower.leaving_signal)
                           : *follower.peer.loss()};
  }
  std::erase_if(followers_, [](const auto& entry) { return entry.second.peer.loss().has_value(); });
  if (has_published_ && agent_.view.electorates.size() > 1 && is_view_known()) {
    agent_.view.commit();
    publish_view();
  }
  if (agent_.listener) accept_connections();
  return events;
}

bool WorkerGroup::any_follower(const std::function<bool(const Follower&)>& test) const {
  return std::ranges::any_of(followers_, [&](const auto& entry) { return test(entry.second); });
}

Admission WorkerGroup::judge(const Hello& hello, const Endpoint& endpoint) {
  using Kind = Admission::Kind;
  if (followers_.contains(hello.rank)) return {Kind::not_now, "another process has that rank"};
  if (!hello.is_established && (is_established_ || hello.rank > agent_.rank()))
    return {Kind::welcome};
  rivals_.push_back(endpoint);
  return {Kind::not_now};
}

void WorkerGroup::accept_connections() {
  constexpr size_t kMostShown = 100;
  const Seconds now = event_loop().now();
  auto [arrivals, refusals] =
      agent_.listener->update(now, std::bind_front(&WorkerGroup::judge, this));
  for (auto& [hello, stream] : arrivals) {
    const std::string address = own_end(stream.descriptor()).host;
    Peer peer(std::move(stream), now, context().deadlines.silence());
    followers_.emplace(hello.rank, Follower{std::move(peer), address, hello.port});
  }
  for (const auto& [task, message, is_near_miss] : refusals) {
    if (refusals_shown_.size() < kMostShown && refusals_shown_.insert(message).second)
      agent_.console.say("warning: " + message);
    if (!task || *task >= context().cluster.size || followers_.contains(*task)) continue;
    if (Absence& absence = absences_[*task]; !absence.near_miss)
      absence = {message, is_near_miss ? std::optional(now) : std::nullopt};
  }
}

void WorkerGroup::take(int task, Follower& follower, AgentMessage message,
                       std::vector<WorkerEvent>& events) {
  const auto pass_on = [&](WorkerEvent& item) {
    if (follower.state != Follower::State::working) return;
    auto* said = std::get_if<MessageReceived>(&item);
    auto* saved = said != nullptr ? std::get_if<Saved>(&said->message) : nullptr;
    if (saved != nullptr && saved->problem.empty()) saved->problem = follower.incoming_problem;
    events.push_back(std::move(item));
  };
  const auto store = [&](const Chunk& chunk) {
    try {
      if (follower.incoming_file >= 0)
        write_at(follower.incoming_file, chunk.offset, chunk.bytes, "it on the chief");
    } catch (const Error& error) {
      follower.incoming_problem = error.what();
    }
  };
  std::visit(
      Overloaded{[&](NodeResources& resources) { follower.resources = std::move(resources); },
                 pass_on, [&](Chunk& chunk) { store(chunk); },
                 [&](View& view) { take_view(follower, std::move(view)); },
                 [&](Holding& holding) {
                   follower.holding = std::move(holding);
                   follower.is_backing_up = false;
                 },
                 [&](Fetched&) { follower.incoming_file = -1; },
                 [&](Leaving& leaving) {
                   follower.leaving_signal = leaving.signal;
                   agent_.view.remove(task);
                   if (has_published_) publish_view();
                 },
                 [&](Halted& halted) {
                   follower.state = Follower::State::idle;
                   std::ranges::copy(halted.unkillable, std::back_inserter(halted_.unkillable));
                 },
                 [](auto&) {}},
      message);
}

// Until it has gathered a majority, a chief goes by the newest view that any task has.
void WorkerGroup::take_view(Follower& follower, View view) {
  if (follower.resources) follower.view_number = view.number;
  if (has_published_) return;
  view.saved_steps = agent_.view.saved_steps = std::max(view.saved_steps, agent_.view.saved_steps);
  if (view.number > agent_.view.number) agent_.view = std::move(view);
}

void WorkerGroup::publish_view() {
  has_published_ = true;
  for (auto& [task, follower] : followers_) {
    if (agent_.view.members.contains(task)) follower.peer.send(agent_.view);
  }
}

bool WorkerGroup::is_view_known() const {
  return std::ranges::all_of(agent_.view.members, [&](const auto& member) {
    const auto found = followers_.find(member.first);
    return member.first == agent_.rank() ||
           (found != followers_.end() && found->second.view_number == agent_.view.number);
  });
}

void WorkerGroup::finish(BackgroundTask background, const std::string& what) {
  DiskWatch disk(agent_, what);
  for (int64_t ticks = -1; !background.is_done(); turn(background.descriptor()))
    disk.observe(std::exchange(ticks, background.ticks()) != background.ticks());
  background.finish();
}

bool WorkerGroup::is_present(int task) const {
  const auto found = followers_.find(task);
  return task == agent_.rank() || (found != followers_.end() && found->second.resources &&
                                   found->second.leaving_signal == 0);
}

WorkerGroup::Absence WorkerGroup::absence(int task) const {
  const auto found = absences_.find(task);
  return found == absences_.end() ? Absence() : found->second;
}

std::map<int, NodeResources> WorkerGroup::nodes() const {
  std::map<int, NodeResources> nodes{{agent_.rank(), context().resources}};
  std::string& ours = nodes[agent_.rank()].address;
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

std::map<int, Endpoint> WorkerGroup::endpoints() const {
  const int our_port = agent_.listener ? agent_.listener->port() : 0;
  std::map<int, Endpoint> endpoints;
  for (const auto& [task, resources] : nodes()) {
    // In a job on loopback, all listen at the coordinator's address, whichever of many that is.
    const bool is_local = agent_.listener && is_loopback(resources.address) && !followers_.empty();
    endpoints[task] = {is_local ? followers_.begin()->second.our_address : resources.address,
                       task == agent_.rank() ? our_port : followers_.at(task).port};
  }
  return endpoints;
}

std::map<int, Holding> WorkerGroup::holdings() const {
  std::map<int, Holding> holdings;
  for (const auto& [task, follower] : followers_) {
    if (is_present(task) && follower.holding.manifest.position.steps > 0)
      holdings[task] = follower.holding;
  }
  return holdings;
}

CheckpointPtr WorkerGroup::fetch(int task) {
  Follower& holder = followers_.at(task);
  Holding holding = std::exchange(holder.holding, {});
  const auto fetched =
      std::make_shared<Checkpoint>(Checkpoint{.manifest = std::move(holding.manifest),
                                              .state = temporary_file(),
                                              .samples = holding.samples});
  holder.incoming_file = fetched->state.get();
  holder.incoming_problem.clear();
  holder.peer.send(Fetch{});
  // A task that is lost and comes again in one turn has no resources yet.
  while (is_present(task) && followers_.at(task).incoming_file >= 0) turn();
  if (const auto found = followers_.find(task); found != followers_.end()) {
    found->second.incoming_file = -1;
    if (!found->second.incoming_problem.empty())
      throw bad_input("{}", found->second.incoming_problem);
  }
  return is_present(task) ? fetched : nullptr;
}

void WorkerGroup::back_up() {
  const auto merit = [&](const auto& entry) {
    const auto& [task, follower] = entry;
    if (!is_present(task) || !agent_.view.members.contains(task)) return 0;
    const NodeResources& ours = context().resources;
    return follower.resources->kernel + follower.resources->sandbox == ours.kernel + ours.sandbox
               ? 1
               : 2;
  };
  const auto deputy = std::ranges::max_element(followers_, {}, merit);
  if (!agent_.held || deputy == followers_.end() || merit(*deputy) == 0) return;
  Follower& follower = deputy->second;
  if (follower.is_backing_up || follower.peer.is_sending_file()) return;
  follower.is_backing_up = true;
  follower.peer.send_file(agent_.held->state.get(), Backup{agent_.held->manifest});
  agent_.view.saved_steps = agent_.held->steps();
  publish_view();
}

void WorkerGroup::start(const Job& job, const std::vector<std::string>& environment,
                        const CheckpointPtr& from) {
  ranks_ = job.attempt.topology.ranks;
  for (auto& [task, follower] : followers_) {
    if (std::ranges::count(ranks_, task, &RankInfo::task) == 0) continue;
    follower.state = Follower::State::working;
    follower.holding = {};
    follower.is_backing_up = false;
    const Start start{job, environment, from->manifest};
    job.resumes() ? follower.peer.send_file(from->state.get(), start) : follower.peer.send(start);
  }
  agent_.workers.start(job, environment, from);
}

bool WorkerGroup::is_lost(int task) const {
  const auto found = followers_.find(task);
  return task != agent_.rank() &&
         (found == followers_.end() || found->second.state == Follower::State::idle);
}

bool WorkerGroup::has_leaver() const {
  return any_follower([](const Follower& follower) {
    return follower.leaving_signal != 0 && follower.state == Follower::State::working;
  });
}

void WorkerGroup::tell(int worker, const SupervisorMessage& order) {
  const int task = ranks_.at(worker).task;
  if (task == agent_.rank()) {
    agent_.workers.tell(worker, order);
  } else if (!is_lost(task)) {
    followers_.at(task).peer.send(Tell{worker, order});
  }
}

void WorkerGroup::give_staging_file(int worker, int descriptor) {
  const int task = ranks_.at(worker).task;
  if (task == agent_.rank()) {
    tell(worker, StagingFile{shared_path(descriptor)});
    return;
  }
  if (is_lost(task)) return;
  Follower& follower = followers_.at(task);
  follower.incoming_file = descriptor;
  follower.incoming_problem.clear();
  follower.peer.send(OpenStagingFile{worker});
}

int64_t WorkerGroup::traffic() const {
  return traffic_;
}

// A follower keeps the same deadlines for its workers, or falls silent.
HaltResult WorkerGroup::halt(const Halt& halt) {
  agent_.workers.begin_halt(halt, context().deadlines.death(), event_loop().now());
  for (auto& [task, follower] : followers_) {
    follower.incoming_file = -1;
    if (follower.state != Follower::State::working) continue;
    follower.state = Follower::State::halting;
    follower.peer.cancel_file();
    follower.peer.send(halt);
  }
  const auto is_halting = [](const Follower& follower) {
    return follower.state == Follower::State::halting;
  };
  for (;; turn()) {
    if (const std::optional<HaltResult> own = agent_.workers.continue_halt(event_loop().now())) {
      agent_.hold(own->rescued);
      halted_.problem = own->problem;
      std::ranges::copy(own->unkillable, std::back_inserter(halted_.unkillable));
    }
    if (!agent_.workers.is_halting() && !any_follower(is_halting))
      return std::exchange(halted_, {});
  }
}

// It waits for them to hang up, because closing a socket with unread bytes in it could discard the
// result. Tasks that are still on their way get a moment to hear why the job never began.
void WorkerGroup::dismiss(const JobResult& result) {
  halt();
  std::set<int> untold;
  for (int task = 1; agent_.view.number == 0 && task < context().cluster.size; ++task) {
    if (!absences_.contains(task)) untold.insert(task);
  }
  for (const Seconds end = event_loop().now() + Seconds(3);
       (!followers_.empty() || !untold.empty()) && event_loop().now() < end; turn()) {
    for (auto& [task, follower] : followers_) {
      if (!std::exchange(follower.has_result, true)) follower.peer.send(result);
      untold.erase(task);
    }
  }
}

bool WorkerGroup::hand_over() {
  halt();
  const auto wait_until = [&](const std::function<bool()>& is_done) {
    while (!is_done() && !SignalWatch::is_urgent()) turn();
  };
  const auto has_no_backup_pending = [&] { return !any_follower(&Follower::is_backing_up); };
  wait_until(has_no_backup_pending);
  back_up();
  wait_until(has_no_backup_pending);
  if (nodes().size() == 1) return false;
  agent_.view.remove(agent_.rank());
  publish_view();
  wait_until([&] {
    return std::ranges::none_of(followers_, [&](const auto& entry) {
      return agent_.view.members.contains(entry.first) &&
             entry.second.view_number != agent_.view.number && entry.second.view_number > 0;
    });
  });
  return true;
}

}  // namespace abreast::engine
