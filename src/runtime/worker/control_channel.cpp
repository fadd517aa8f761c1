#include "runtime/worker/control_channel.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/frames.h"

namespace abreast::engine {

ControlChannel::ControlChannel(int socket, Heartbeat& heartbeat)
    : socket_(socket),
      heartbeat_(heartbeat),
      store_({.publish = [this](const auto& key, const auto& value) { send(Entry{key, value}); },
              .ask = [this](const auto& key) { send(EntryWanted{key}); }}),
      thread_([this](const std::stop_token& stop) { listen(stop); }) {}

void ControlChannel::send(const WorkerMessage& message) {
  const std::scoped_lock lock(sending_);
  write_frame(socket_, encode(message));
}

SupervisorMessage ControlChannel::ask(const WorkerMessage& message) {
  send(message);
  std::unique_lock lock(mutex_);
  answered_.wait(lock, [&] { return answer_.has_value(); });
  return *std::exchange(answer_, std::nullopt);
}

Requests ControlChannel::take_requests() {
  return {.checkpoint = checkpoint_requested_ && checkpoint_requested_.exchange(false),
          .stop = stop_requested_};
}

void ControlChannel::watch_backlog(std::function<Backlog()> backlog) {
  const std::scoped_lock lock(mutex_);
  backlog_ = std::move(backlog);
}

void ControlChannel::listen(const std::stop_token& stop) {
  constexpr int kMillisecondsBetweenBeats = 200;
  FrameStream orders(Descriptor(check_system(fcntl(socket_, F_DUPFD_CLOEXEC, 0), "fcntl")));
  for (int64_t progress = -1; !stop.stop_requested();) {
    {
      const std::scoped_lock lock(mutex_);
      const bool is_held_up =
          std::exchange(progress, heartbeat_.progress()) == heartbeat_.progress();
      heartbeat_.beat(is_held_up && backlog_ ? backlog_() : Backlog::none);
    }
    pollfd interest = orders.interest();
    poll(&interest, 1, kMillisecondsBetweenBeats);
    orders.pump();
    while (const std::optional<std::string> frame = orders.next())
      take(decode_supervisor_message(*frame));
    if (!orders.is_open()) _exit(static_cast<int>(Failure::device));  // the supervisor has gone
  }
}

void ControlChannel::take(SupervisorMessage order) {
  if (const auto* entry = std::get_if<Entry>(&order)) {
    store_.learn(entry->key, entry->value);
  } else if (const auto* requests = std::get_if<Requests>(&order)) {
    if (requests->checkpoint) checkpoint_requested_ = true;
    if (requests->stop) stop_requested_ = true;
  } else {
    const std::scoped_lock lock(mutex_);
    answer_ = std::move(order);
    answered_.notify_all();
  }
}

}  // namespace abreast::engine
