#pragma once

// What the chief and the other tasks' supervisors, its followers, say to each other once they have
// shaken hands. The chief decides everything, so a partition cannot leave two halves training.

#include <string>
#include <variant>
#include <vector>

#include "agent/cluster/node_resources.h"
#include "core/job/messages.h"
#include "core/job/worker_status.h"

namespace abreast::engine {

// News of a worker.
struct MessageReceived {
  int worker = 0;
  WorkerMessage message;
};

struct WorkerDied {
  int worker = 0;
  int wait_status = 0;
  bool for_memory = false;  // the kernel killed it
};

struct StatusSampled {
  int worker = 0;
  WorkerStatus status;
};

using WorkerEvent = std::variant<MessageReceived, WorkerDied, StatusSampled>;

// From a follower. Its first word is its NodeResources.
struct Halted {
  std::vector<int> survivors;  // workers that would not die
};

// It has been told to stop, and will go after the next Halt.
struct Leaving {
  int signal = 0;
};

// From the chief. The job's files are the follower's own, and the checkpoint has come before.
struct Start {
  Job job;
  std::vector<std::string> environment;
};

struct Tell {
  int worker = 0;
  SupervisorMessage order;
};

// Give this worker a file to write, and send that before passing its Saved on.
struct OpenStagingFile {
  int worker = 0;
};

struct Halt {};

// How the job ended.
struct JobResult {
  std::optional<Failure> failure;
  int signal = 0;
  std::string message;
  std::string hint;
};

// Either way.
struct Chunk {
  int64_t offset = 0;
  std::string bytes;
};

struct KeepAlive {};

using AgentMessage = std::variant<NodeResources, WorkerEvent, Halted, Leaving, Start, Tell,
                                  OpenStagingFile, Halt, JobResult, Chunk, KeepAlive>;

std::string encode(const AgentMessage& message);
AgentMessage decode_agent_message(std::string_view bytes);

}  // namespace abreast::engine
