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

// A worker's end of the channel to its supervisor. One thread listens, and another keeps the
// heartbeat going, so that nothing but the kernel can hold that up.
class ControlChannel {
 public:
  ControlChannel(int socket, Heartbeat& heartbeat);

  void send(const WorkerMessage& message);
  // Sends a message that has an answer, and waits for that. It returns nothing if it is stopped.
  std::optional<SupervisorMessage> ask(const WorkerMessage& message,
                                       const std::stop_token& stop = {});
  // A request for a checkpoint is given once, and one to stop from then on.
  Requests take_requests();
  KeyValueStore& store() { return store_; }

  // An Abort stops this token. Each Assignment brings a new one.
  std::stop_token abort();
  void wait_for_abort();

  // The thread calls this while the worker makes no progress, and at no other time.
  void watch_backlog(std::function<Backlog()> backlog);

 private:
  void listen(const std::stop_token& stop);
  void note_hold_up(bool is_held_up);
  void take(SupervisorMessage order);
  void take_abort();
  void take_answer(SupervisorMessage answer);
  Stacks inspect(const DumpStacks& wanted) const;

  int socket_;
  Heartbeat& heartbeat_;
  KeyValueStore store_;
  std::mutex sending_;
  std::atomic<bool> checkpoint_requested_ = false;
  std::atomic<bool> stop_requested_ = false;
  std::atomic<bool> is_asking_ = false;

  std::mutex mutex_;  // for the next four
  std::condition_variable_any answered_;
  std::optional<SupervisorMessage> answer_;
  std::function<Backlog()> backlog_;
  std::stop_source abort_;

  // These are last, so that they stop before the rest is destroyed.
  std::jthread listener_;
  std::jthread beater_;
};

}  // namespace abreast::engine
