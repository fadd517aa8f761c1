#pragma once

// The status that a worker keeps up to date for its supervisor.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace abreast::engine {

// One call of a communicator.
struct CommCall {
  enum class Kind { connect, all_reduce, reduce_scatter, all_gather, broadcast, exchange };

  Kind kind = Kind::connect;
  int peer = -1;       // a worker: the root of a broadcast, or the first other end of an exchange
  uint64_t group = 0;  // stands for its members
  int64_t number = 0;  // among the group's collectives; an exchange is none
  int64_t bytes = 0;

  bool is_collective() const { return kind != Kind::exchange; }
  bool operator==(const CommCall&) const = default;
};

// The last is a user's program, outside any step.
enum class Phase { setting_up, compute, input, communication, saving, user_code };

struct PhaseInfo {
  int64_t step = 0;
  Phase phase = Phase::setting_up;
  CommCall call;                   // in communication
  std::array<char, 40> subject{};  // otherwise, perhaps, a node's name
};

// An accelerator runs behind its host, and may be stuck at an earlier point.
enum class Backlog { none, compute, communication };

struct WorkerStatus {
  int process = 0;
  bool is_stopped = false;  // by a signal or a debugger
  bool is_starved = false;  // its heartbeat waits for a core or for a page of memory
  // These two counters keep growing: the first while the process runs at all, and the second while
  // it makes progress.
  int64_t heartbeats = 0;
  int64_t progress = 0;
  int64_t traffic = 0;      // grows while a collective that holds it up moves bytes
  double step_seconds = 0;  // 0 until it has taken one
  Backlog backlog = Backlog::none;
  PhaseInfo phase_info;
  std::vector<CommCall> collectives;  // the last few that it began, oldest first

  // For other workers.
  bool is_waiting() const {
    return backlog == Backlog::none ? phase_info.phase == Phase::communication
                                    : backlog == Backlog::communication;
  }
};

// "all_reduce of 388 KiB". `names` are the workers'.
std::string describe(const CommCall& call, const std::vector<std::string>& names);
// "computing 'gru'", "waiting for input"
std::string describe(const WorkerStatus& status, const std::vector<std::string>& names);

}  // namespace abreast::engine
