#pragma once

#include <memory>
#include <optional>

#include "agent/supervisor/process.h"
#include "base/file.h"
#include "core/job/fork_request.h"

namespace abreast::engine {

// The supervisor's hold on a dormant copy of a worker, from which it forks replacements for lost
// ones. See runtime/worker/fork_server.h.
class ForkServer {
 public:
  ForkServer();
  ForkServer(const ForkServer&) = delete;
  ForkServer& operator=(const ForkServer&) = delete;
  ~ForkServer();

  // Starts a worker that is to leave the server behind.
  std::unique_ptr<Process> start_with(ProcessSpec spec);
  // Notices when the server has come to be.
  void update();
  bool is_ready();
  // Returns null if the server has gone.
  std::unique_ptr<Process> fork(const ForkRequest& request);

 private:
  // While it lives, this process becomes the parent of its orphaned descendants.
  class Adopting {
   public:
    Adopting();
    Adopting(const Adopting&) = delete;
    Adopting& operator=(const Adopting&) = delete;
    ~Adopting();

   private:
    int previous_ = 0;
  };

  std::optional<pid_t> receive(int milliseconds) const;

  Descriptor socket_;
  Descriptor servers_end_;
  std::optional<Adopting> adopting_;
  std::optional<Process> process_;
};

}  // namespace abreast::engine
