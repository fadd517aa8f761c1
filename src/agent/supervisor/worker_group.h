#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/supervisor/agent.h"
#include "agent/supervisor/peer.h"
#include "base/background_task.h"

namespace abreast::engine {

// The chief's hold on all of a job's workers: its own, and those of the other tasks.
class WorkerGroup {
 public:
  explicit WorkerGroup(Agent& agent) : agent_(agent) {}

  Agent& agent() const { return agent_; }
  const NodeContext& context() const { return agent_.context; }
  EventLoop& event_loop() const { return agent_.event_loop; }

  // Sleeps until something happens, or briefly, and sees to the connections.
  std::vector<WorkerEvent> turn(int also_wake_for = -1);
  // Turns until the task is done. `what` is for the warning if it stops getting on.
  void finish(BackgroundTask background, const std::string& what);

  // By rank, of the tasks that are here and mean to stay.
  std::map<int, NodeResources> nodes() const;
  std::map<int, Endpoint> endpoints() const;
  bool is_present(int task) const;
  // What became of a task that is not, if anything is known.
  struct Absence {
    std::string reason;
    std::optional<Seconds> near_miss;  // when it was first turned away for a difference
  };
  Absence absence(int task) const;

  // A chief with a majority admits any task. One without yields to it, and to any of a lower rank.
  void set_established(bool is_established) { is_established_ = is_established; }
  // Where those are that it has yielded to.
  std::vector<Endpoint> take_rivals() { return std::exchange(rivals_, {}); }
  // Tells all tasks the agent's view. A proposal is committed once all have answered.
  void publish_view();

  // What the other tasks hold of a run's state, by rank.
  std::map<int, Holding> holdings() const;
  // Returns null if the task was lost meanwhile. Either way it no longer counts as holding that.
  CheckpointPtr fetch(int task);
  // Sends the agent's state to a task on another host, unless one is still on its way.
  void back_up();

  void start(const Job& job, const std::vector<std::string>& environment,
             const CheckpointPtr& from);
  // Of the tasks that have been started: whether one has gone, and whether any wants to.
  bool is_lost(int task) const;
  bool has_leaver() const;
  void tell(int worker, const SupervisorMessage& order);
  // What the worker saves will be in this file by the time that its Saved is heard.
  void give_staging_file(int worker, int descriptor);
  // Grows while files travel from other hosts, or to their start.
  int64_t traffic() const;
  // Ends the attempt. What is rescued is then the agent's, or among the holdings.
  HaltResult halt(const Halt& halt = {});

  // Tells the other tasks how the job ended.
  void dismiss(const JobResult& result);
  // Leaves the job to the other tasks. Returns false if there is none.
  bool hand_over();

 private:
  struct Follower {
    enum class State { idle, working, halting };

    Peer peer;
    std::string our_address;  // as it reached us
    int port = 0;
    std::optional<NodeResources> resources;
    int64_t view_number = 0;
    Holding holding;
    State state = State::idle;
    int leaving_signal = 0;
    bool has_result = false;
    bool is_backing_up = false;
    int incoming_file = -1;
    std::string incoming_problem;
  };

  Admission judge(const Hello& hello, const Endpoint& endpoint);
  void accept_connections();
  void take(int task, Follower& follower, AgentMessage message, std::vector<WorkerEvent>& events);
  void take_view(Follower& follower, View view);
  bool is_view_known() const;
  bool any_follower(const std::function<bool(const Follower&)>& test) const;

  Agent& agent_;
  std::map<int, Follower> followers_;
  std::map<int, Absence> absences_;
  std::set<std::string> refusals_shown_;
  std::vector<Endpoint> rivals_;
  std::vector<RankInfo> ranks_;
  HaltResult halted_;
  int64_t traffic_ = 0;
  bool is_established_ = false;
  bool has_published_ = false;
};

}  // namespace abreast::engine
