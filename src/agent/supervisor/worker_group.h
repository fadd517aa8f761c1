#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/supervisor/follower.h"
#include "agent/supervisor/listener.h"
#include "agent/supervisor/peer.h"
#include "base/background_task.h"

namespace abreast::engine {

// The chief's hold on all of a job's workers: its own, and those of the other tasks. A job on one
// host is a group with no others, and opens no port.
class WorkerGroup {
 public:
  WorkerGroup(const NodeContext& node, EventLoop& event_loop, Console& console);

  const NodeContext& node() const { return node_; }
  EventLoop& event_loop() const { return event_loop_; }
  int port() const { return listener_->port(); }

  // Sleeps until something happens, or briefly, and sees to the connections.
  std::vector<WorkerEvent> turn(int also_wake_for = -1);
  // Turns until the task is done. `what` is for the error if it stops getting on.
  void finish(BackgroundTask background, const std::string& what);

  // By rank, of the tasks that are here and mean to stay.
  std::map<int, NodeResources> nodes() const;
  bool is_present(int task) const;
  // What became of a task that is not, if anything is known.
  struct Absence {
    std::string reason;
    std::optional<Seconds> near_miss;  // when it was first turned away for a difference
  };
  Absence absence(int task) const;

  void start(const Job& job, const std::vector<std::string>& environment);
  // Of the tasks that have been started: whether one has gone, and whether any wants to.
  bool is_lost(int task) const;
  bool has_leaver() const;
  void tell(int worker, const SupervisorMessage& order);
  // What the worker saves will be in this file by the time that its Saved is heard.
  void give_staging_file(int worker, int descriptor);
  // Grows while files travel between hosts.
  int64_t traffic() const;
  // Ends all workers. Returns those that would not die.
  std::vector<int> halt();

  // Tells the other tasks how the job ended.
  void dismiss(const JobResult& result);

 private:
  struct Follower {
    enum class State { idle, working, halting };

    Peer peer;
    std::string our_address;  // as it reached us
    std::optional<NodeResources> resources;
    State state = State::idle;
    int leaving_signal = 0;
    bool has_result = false;
    int staging_file = -1;
    std::string staging_problem;
  };

  void accept_connections();
  void take(Follower& follower, AgentMessage message, std::vector<WorkerEvent>& events);

  const NodeContext& node_;
  EventLoop& event_loop_;
  Console& console_;
  std::optional<Listener> listener_;
  std::map<int, Follower> followers_;
  std::map<int, Absence> absences_;
  std::set<std::string> refusals_shown_;
  std::optional<LocalWorkerGroup> local_workers_;
  std::vector<RankInfo> ranks_;
  std::vector<int> survivors_;
  bool has_started_ = false;
};

}  // namespace abreast::engine
