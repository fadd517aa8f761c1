#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace abreast::engine {

struct ProcessSpec {
  std::vector<std::string> command;      // the first is a path
  std::vector<std::string> environment;  // NAME=value, in place of ours of that name
  std::vector<int> cores;                // empty for all
  std::vector<int> descriptors;          // to inherit, under the same numbers
};

// "was killed by SIGKILL", "exited with status 1"
std::string describe_end(int wait_status);

// The kernel's letter for what a process is doing, such as T if a signal has stopped it.
char state_of(pid_t process);

// A child that cannot outlive this object, nor this process however that ends. It ignores Ctrl-C
// and SIGTERM, which go to a whole group: what happens then is the supervisor's decision. Nothing
// here waits, because a child that is stuck in a driver may never go.
class Process {
 public:
  explicit Process(const ProcessSpec& spec);
  explicit Process(pid_t adopted) : pid_(adopted) {}
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { kill(); }

  pid_t pid() const { return pid_; }
  // Its wait status, once it has ended.
  std::optional<int> poll();
  void kill();

  struct Activity {
    bool is_stopped = false;
    int64_t work = 0;  // grows with the processor time that it gets, and the pages that it loads
  };
  Activity activity() const;
  // Whether that thread would run if the kernel had a core or a page for it.
  bool is_starved(int thread) const;

 private:
  pid_t pid_;
  std::optional<int> status_;
};

}  // namespace abreast::engine
