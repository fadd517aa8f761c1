#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "core/job/heartbeat.h"
#include "core/job/messages.h"
#include "runtime/comm/connect.h"
#include "runtime/device/activity_clock.h"
#include "runtime/memory/device_memory.h"

namespace abreast::engine {

// What a worker can give its supervisor when the attempt is aborted.
class Rescuer {
 public:
  Rescuer() = default;
  Rescuer(const Rescuer&) = delete;
  Rescuer& operator=(const Rescuer&) = delete;
  virtual ~Rescuer() = default;

  virtual std::optional<StepMark> offer() const = 0;
  // Writes a checkpoint of that step with no other worker's help, or throws. It is called once, on
  // a thread of its own, while the worker's thread stands still in the middle of a later step.
  virtual void rescue(int descriptor) = 0;
};

// One worker's place in a job: its device, its peers, and its channel to the supervisor.
struct Worker {
  int id = 0;
  int count = 1;
  c10::Device device = c10::kCPU;
  DeviceMemory& memory;
  Heartbeat& heartbeat;
  ActivityClock clock;
  Connect connect;
  Connect connect_hosts;                  // for tensors in host memory; it never involves a GPU
  std::function<int64_t()> buffer_bytes;  // of all its communicators
  std::function<void(const WorkerMessage&)> send;
  std::function<SupervisorMessage(const WorkerMessage&)> ask;
  std::function<Requests()> take_requests = [] { return Requests(); };

  int leader = 0;                  // the first device of the plan
  Group active;                    // the plan's devices, or all until there is a plan
  int64_t idle_bytes = 0;          // of a program's own tensors and cuBLAS's, which no limit counts
  int64_t communicator_bytes = 0;  // that one group takes of a GPU, outside the allocator
  // For a failure's report: the step in progress, and, if another plan might do better, the memory
  // that this one expected of the device (0 if it had no estimate).
  int64_t traced_steps = 0;
  int64_t step = 0;
  std::optional<int64_t> planned_bytes;

  Rescuer* rescuer = nullptr;
  std::vector<int> tasks;  // by worker, or empty if one supervisor has started them all

  Group everyone() const;
  // Whether two workers can open each other's files.
  bool are_neighbours(int first, int second) const {
    return tasks.empty() || tasks[first] == tasks[second];
  }
  // Every member's numbers, by rank. This waits for the device.
  std::vector<std::vector<double>> gather(const Group& group,
                                          const std::vector<double>& mine) const {
    return gather_numbers(connect(group), device, mine);
  }
  // The same, while the device goes on with whatever it has queued.
  std::vector<std::vector<double>> gather_on_host(const Group& group,
                                                  const std::vector<double>& mine) const {
    return gather_numbers(connect_hosts(group), c10::kCPU, mine);
  }

  StagingFile ask_for_staging_file(const StagingFileRequest& wanted) const {
    return std::get<StagingFile>(ask(wanted));
  }
  void limit_memory(int64_t bytes) const { memory.set_limit(idle_bytes + bytes); }
  void lift_memory_limit() const { limit_memory(memory.used_bytes() + memory.available_bytes()); }
  // What all workers know alike, only the leader tells.
  void announce(const WorkerMessage& message) const {
    if (id == leader) send(message);
  }
};

// Gives the calling thread these cores, and LibTorch a thread for each.
void use_cores(const std::vector<int>& cores);

}  // namespace abreast::engine
