#pragma once

#include <deque>
#include <string>
#include <vector>

#include "agent/supervisor/event_loop.h"
#include "agent/supervisor/process.h"
#include "agent/supervisor/protocol.h"
#include "base/frames.h"
#include "core/hardware/host.h"
#include "core/job/heartbeat.h"

namespace abreast::engine {

// What one task has for its workers, whatever the attempt.
struct WorkerSpec {
  std::vector<std::string> worker_command;
  Files files;
  std::vector<Descriptor> descriptors;  // those of the model and the data
  Host host = Host::current();
  std::vector<std::string> visible_gpus;
};

// The workers that one task runs in one attempt. It reports what they do, and leaves decisions to
// its caller.
class LocalWorkerGroup {
 public:
  // Starts those of the job's workers that belong to `task`. `job.files` gives the checkpoint.
  LocalWorkerGroup(const WorkerSpec& worker_spec, int task, Job job,
                   const std::vector<std::string>& environment);

  void add_interests(std::vector<pollfd>& interests) const;
  // Before a death or a failure there is always a fresh sample of every worker.
  std::vector<WorkerEvent> collect(Seconds now);
  void tell(int worker, const SupervisorMessage& order);

  void kill();
  // Those that have not yet gone.
  std::vector<int> survivors();

 private:
  struct Member {
    Member(int id, Descriptor channel, int heartbeat, const ProcessSpec& spec)
        : id(id), channel(std::move(channel)), heartbeat(heartbeat), process(spec) {}

    int id;
    FrameStream channel;
    Heartbeat heartbeat;
    Process process;
    int64_t early_beats = 0;
    bool is_death_reported = false;
  };

  static WorkerStatus sample(Member& member);

  Host host_;
  int64_t memory_kills_;
  std::deque<Member> members_;
  Seconds next_sample_{0};
};

// Has one worker run a helper job, and returns its answer.
WorkerMessage run_helper_job(const std::vector<std::string>& worker_command, Job job,
                             Seconds deadline, EventLoop& event_loop);

}  // namespace abreast::engine
