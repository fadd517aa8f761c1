#pragma once

#include <optional>

#include "agent/ranks/call_log.h"
#include "agent/supervisor/process.h"
#include "base/environment.h"
#include "base/file.h"

namespace abreast::engine {

// One process of a user's program, and what its sitecustomize.py has said. Unlike a worker, it
// keeps its own ways with signals.
class RankProcess {
 public:
  struct Spec {
    int rank = 0;
    std::vector<std::string> command;
    Variables variables;
    // Whether a program that starts a job of Abreast's is to have the variables taken back.
    bool is_tentative = false;
    Path folder;  // that has sitecustomize.py
  };

  explicit RankProcess(const Spec& spec);

  // Takes what it has said since the last call. Returns whether it has got any further.
  bool read(CallLog& log);
  std::optional<int> status() { return process_->poll(); }
  bool is_running() { return !status(); }
  // It is stopped by a signal.
  bool is_frozen() const;
  void signal(int number);
  void pin(const std::vector<int>& cores) const;
  // Has Python write its stack, which stack() can read a moment later.
  void ask_for_stack();
  std::string stack() const;

  int rank() const { return rank_; }
  pid_t pid() const { return python_.value_or(process_->pid()); }
  // What it gave init_process_group(), once it has called that.
  const std::optional<std::string>& backend() const { return backend_; }
  const std::string& line() const { return line_; }
  // When an exception ended it.
  std::optional<double> raised_at() const { return raised_at_; }

 private:
  void take(std::string_view text, CallLog& log);

  int rank_;
  Path stack_file_;
  std::pair<Descriptor, Descriptor> pipe_ = make_pipe();
  std::string unread_;
  std::optional<Process> process_;
  std::optional<pid_t> python_;  // which a shell may have started
  std::optional<std::string> backend_;
  std::string line_;
  std::optional<double> raised_at_;
};

}  // namespace abreast::engine
