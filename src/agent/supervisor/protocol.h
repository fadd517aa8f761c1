#pragma once

// What the chief and the other tasks' supervisors, its followers, say to each other once they have
// shaken hands. The chief decides everything, and a task follows one chief at a time.

#include <string>
#include <variant>
#include <vector>

#include "agent/cluster/node_resources.h"
#include "agent/supervisor/view.h"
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

// From a follower. It first sends its View and its Holding, and then its NodeResources. It answers
// each View with the same, and each Backup, Halt and Fetch with its Holding.
struct Holding {
  Manifest manifest;  // of the newest state that it has, which may have no step
  std::vector<int64_t> samples;
  bool is_live = false;  // it is of the job in progress, and was not found in --out
};

struct Halted {
  std::vector<int> unkillable;  // workers that would not die
};

// It has sent the file of its Holding.
struct Fetched {};

// It has been told to stop, and will go after the next Halt.
struct Leaving {
  int signal = 0;
};

// From the chief. The job's files are the follower's own, and the checkpoint has come before.
struct Start {
  Job job;
  std::vector<std::string> environment;
  Manifest manifest;
};

// Keep the file that has just come, in case the chief is lost.
struct Backup {
  Manifest manifest;
};

struct Fetch {};

struct Tell {
  int worker = 0;
  SupervisorMessage order;
};

// Give this worker a file to write, and send that before passing its Saved on.
struct OpenStagingFile {
  int worker = 0;
};

struct Halt {
  enum class Mode {
    kill,
    rescue,  // first take the last step's state from a worker that has it
    keep,    // and then keep the workers that can go on to another attempt
  };

  Mode mode = Mode::kill;
  std::vector<int> culprits;  // which are killed at once
};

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

using AgentMessage =
    std::variant<NodeResources, WorkerEvent, Halted, Leaving, Start, Tell, OpenStagingFile, Halt,
                 JobResult, Chunk, KeepAlive, View, Holding, Backup, Fetch, Fetched>;

std::string encode(const AgentMessage& message);
AgentMessage decode_agent_message(std::string_view bytes);

}  // namespace abreast::engine
