#pragma once

#include <map>
#include <memory>
#include <optional>

#include "core/job/worker_env.h"
#include "runtime/worker/control_channel.h"
#include "runtime/worker/worker.h"

namespace abreast::engine {

using Connector =
    std::function<std::unique_ptr<Communicator>(Transport, const Rendezvous&, const Membership&)>;

// A worker's whole life, which may span several attempts.
class WorkerProcess {
 public:
  // Returns with the device open and the links tested. If that fails, or if the job is only a
  // helper job, it never returns.
  explicit WorkerProcess(const WorkerEnv& env, Connector connector = connect);

  const Job& job() const { return job_; }
  Worker& worker() { return *worker_; }

  // Reports that the work is done, and returns if the attempt is aborted after that.
  void finish_attempt();
  bool is_aborted() { return channel_.abort().stop_requested(); }
  // Once nothing refers to the aborted attempt's job and worker, this joins the next attempt.
  void rejoin();

  [[noreturn]] void finish() { leave(Finished{}); }
  // With the exception that is being handled. The hint is for a lack of memory.
  [[noreturn]] void fail(const std::string& memory_hint = "");

  // An interpreter sets this to a function that makes a call without holding its lock.
  std::function<void(const std::function<void()>&)> unlocked = [](const auto& call) { call(); };

 private:
  // Returns false if the attempt was aborted first.
  bool join(int id, int job_file);
  void open_device(int id);
  void make_worker(int id);
  Communicator& communicator(const Group& group);
  Communicator& host_communicator(const Group& group);
  std::unique_ptr<Communicator> open_group(const std::string& name, const Group& group,
                                           Transport transport, const Membership& member);
  void pass_link_test();
  SupervisorMessage ask(const WorkerMessage& message);
  Failed describe_failure() const;
  void on_interruption();
  void pause_for_rescue();
  [[noreturn]] void leave(const WorkerMessage& last_message);

  Heartbeat heartbeat_;
  ControlChannel channel_;
  Connector connector_;
  Job job_;
  Descriptor checkpoint_;
  c10::Device device_ = c10::kCPU;
  std::unique_ptr<DeviceMemory> memory_;
  std::map<Group, std::unique_ptr<Communicator>> groups_;
  std::map<Group, std::unique_ptr<Communicator>> host_groups_;  // beside those that use NCCL
  std::unique_ptr<Worker> worker_;
  bool has_paused_ = false;
};

// What a program that is nothing but a worker is made of.
struct WorkerParts {
  std::function<void(const Job&, Worker&)> work;
  Connector connector = connect;
};

int run_worker(const WorkerParts& parts);

}  // namespace abreast::engine
