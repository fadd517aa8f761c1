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

// A worker's whole life, from its start to its last message.
class WorkerProcess {
 public:
  // Returns with the device open and the links tested. If that fails, or if the job is only an
  // helper job, it never returns.
  explicit WorkerProcess(const WorkerEnv& env, Connector connector = connect);

  const Job& job() const { return job_; }
  Worker& worker() { return *worker_; }

  [[noreturn]] void finish() { leave(Finished{}); }
  // With the exception that is being handled. The hint is for a lack of memory.
  [[noreturn]] void fail(const std::string& memory_hint = "");

 private:
  void open_device(int id);
  Communicator& communicator(const Group& group);
  void pass_link_test();
  [[noreturn]] void leave(const WorkerMessage& last_message);

  Heartbeat heartbeat_;
  ControlChannel channel_;
  Connector connector_;
  Job job_;
  std::unique_ptr<DeviceMemory> memory_;
  std::map<Group, std::unique_ptr<Communicator>> groups_;
  std::unique_ptr<Worker> worker_;
};

// What a program that is nothing but a worker is made of.
struct WorkerParts {
  std::function<void(const Job&, Worker&)> work;
  Connector connector = connect;
};

int run_worker(const WorkerParts& parts);

}  // namespace abreast::engine
