#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "base/file.h"
#include "core/job/worker_status.h"

namespace abreast::engine {

// A worker's status, in memory that it shares with its supervisor. Writing takes no lock and no
// system call, and what was written can be read after the worker has frozen or died.
class Heartbeat {
 public:
  // Makes an empty file to hold a heartbeat.
  static Descriptor make_file();

  Heartbeat() : Heartbeat(make_file().get()) {}
  explicit Heartbeat(int file) : mapping_(file, Mapping::Access::write) {}

  // The worker's main thread calls these. Each of the first three counts as progress.
  void enter(Phase phase, std::string_view subject = {});
  void enter(const PhaseInfo& phase_info);
  void tick() { enter(phase_info_); }
  const PhaseInfo& phase_info() const { return phase_info_; }
  void begin_collective(const CommCall& call);
  void set_step(int64_t step) { phase_info_.step = step; }
  void set_step_seconds(double seconds);
  // The observer is called whenever a phase is entered.
  void observe(std::function<void(const PhaseInfo&)> observer) { observer_ = std::move(observer); }

  // For a worker that goes on into another attempt.
  void reset();

  // One thread does nothing but call this.
  void beat();
  // The worker's control thread calls these.
  void set_backlog(Backlog backlog);
  void set_traffic(int64_t traffic);

  // Any thread or process may call these.
  int64_t progress() const;
  int beating_thread() const;
  WorkerStatus read() const;

 private:
  struct Page;
  Page& page() const;

  Mapping mapping_;
  PhaseInfo phase_info_;
  std::function<void(const PhaseInfo&)> observer_;
};

}  // namespace abreast::engine
