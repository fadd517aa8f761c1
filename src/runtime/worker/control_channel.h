#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "base/key_value_store.h"
#include "core/job/heartbeat.h"
#include "core/job/messages.h"

namespace abreast::engine {

// A worker's end of the channel to its supervisor. A thread listens, and keeps the heartbeat going.
class ControlChannel {
 public:
  ControlChannel(int socket, Heartbeat& heartbeat);

  void send(const WorkerMessage& message);
  // Sends a message that has an answer, and waits for that.
  SupervisorMessage ask(const WorkerMessage& message);
  // A request for a checkpoint is given once, and one to stop from then on.
  Requests take_requests();
  KeyValueStore& store() { return store_; }

  // The thread calls this while the worker makes no progress, and at no other time.
  void watch_backlog(std::function<Backlog()> backlog);

 private:
  void listen(const std::stop_token& stop);
  void take(SupervisorMessage order);

  int socket_;
  Heartbeat& heartbeat_;
  KeyValueStore store_;
  std::mutex sending_;
  std::atomic<bool> checkpoint_requested_ = false;
  std::atomic<bool> stop_requested_ = false;

  std::mutex mutex_;  // for the next three
  std::condition_variable answered_;
  std::optional<SupervisorMessage> answer_;
  std::function<Backlog()> backlog_;

  std::jthread thread_;  // last, so that it stops before the rest is destroyed
};

}  // namespace abreast::engine
