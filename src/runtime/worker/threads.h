#pragma once

// What this process's threads are doing, for a supervisor that has seen no progress.

#include <csignal>
#include <string>

namespace abreast::engine {

// While it lives, the threads that this one starts are helpers, as those of CUDA and NCCL are.
class StartingHelpers {
 public:
  StartingHelpers();
  StartingHelpers(const StartingHelpers&) = delete;
  StartingHelpers& operator=(const StartingHelpers&) = delete;
  ~StartingHelpers();

 private:
  std::string name_;
};

// Whether every thread but the helpers waits, with no time limit, for another of them. Nothing
// outside the process can end such a wait.
bool is_deadlocked();

// An interpreter may handle this signal by writing its threads' stacks to the file.
inline constexpr int kInterpreterStackSignal = SIGURG;
int interpreter_stack_file();

// The interpreter's stacks, and the C++ stacks of the main thread and of any other that is busy.
std::string describe_stacks();

}  // namespace abreast::engine
