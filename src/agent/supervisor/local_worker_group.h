#pragma once

#include <list>
#include <string>
#include <vector>

#include "agent/supervisor/event_loop.h"
#include "agent/supervisor/fork_server.h"
#include "agent/supervisor/halting.h"

namespace abreast::engine {

// What one task has for its workers, whatever the attempt.
struct WorkerSpec {
  std::vector<std::string> worker_command;
  Files files;
  std::vector<Descriptor> descriptors;  // those of the model and the data
  Host host = Host::current();
  std::vector<std::string> visible_gpus;
  // Whether a worker can go from one attempt to the next, as a user's own program cannot.
  bool is_reusable = false;
};

// The workers that one task runs. It reports what they do, and leaves decisions to its caller.
class LocalWorkerGroup {
 public:
  LocalWorkerGroup(const WorkerSpec& spec, int task) : spec_(spec), task_(task) {}

  // Starts those of the job's workers that belong to this task, or gives their parts to idle ones.
  void start(Job job, const std::vector<std::string>& environment, CheckpointPtr from);
  // From then until they have been halted.
  bool is_working() const { return from_ != nullptr; }

  void add_interests(std::vector<pollfd>& interests) const;
  // Before a death or a failure there is always a fresh sample of every worker.
  std::vector<WorkerEvent> collect(Seconds now);
  void tell(int worker, const SupervisorMessage& order);

  void begin_halt(Halt halt, Seconds death_deadline, Seconds now);
  bool is_halting() const { return halting_.has_value(); }
  // Returns the result once the halt is over.
  std::optional<HaltResult> continue_halt(Seconds now);
  // Kills the workers, and waits for a while until they have gone.
  void kill(EventLoop& event_loop, Seconds death_deadline);

 private:
  void start_worker(const Job& job, int id, int shared_file);
  std::vector<std::string> environment_for(const Job& job, const Device& device) const;

  const WorkerSpec& spec_;
  int task_;
  std::optional<ForkServer> fork_server_;
  std::list<LocalWorker> workers_;
  std::list<LocalWorker> dismissed_;  // idle ones that had no part in the next attempt
  std::optional<Halting> halting_;
  // These are of the current attempt.
  std::vector<std::string> environment_;
  CheckpointPtr from_;
  Descriptor job_file_;
  bool has_callbacks_ = false;
  int64_t memory_kills_ = 0;
  Seconds next_sample_{0};
};

// Has one worker run a helper job, and returns its answer.
WorkerMessage run_helper_job(const std::vector<std::string>& worker_command, Job job,
                             Seconds deadline, EventLoop& event_loop);

}  // namespace abreast::engine
