#include "runtime/worker/control_channel.h"

#include <unistd.h>

#include "base/frames.h"
#include "base/helper_thread.h"
#include "base/overloaded.h"
#include "base/socket.h"
#include "runtime/worker/threads.h"

namespace abreast::engine {
namespace {

constexpr std::chrono::milliseconds kBetweenBeats{200};

}  // namespace

ControlChannel::ControlChannel(int socket, Heartbeat& heartbeat)
    : socket_(socket),
      heartbeat_(heartbeat),
      store_({.publish = [this](const auto& key, const auto& value) { send(Entry{key, value}); },
              .ask = [this](const auto& key) { send(EntryWanted{key}); }}),
      listener_([this](const std::stop_token& stop) { listen(stop); }),
      beater_([this](const std::stop_token& stop) {
        name_helper_thread("beat");
        for (; !stop.stop_requested(); std::this_thread::sleep_for(kBetweenBeats))
          heartbeat_.beat();
      }) {}

void ControlChannel::send(const WorkerMessage& message) {
  const std::scoped_lock lock(sending_);
  write_frame(socket_, encode(message));
}

std::optional<SupervisorMessage> ControlChannel::ask(const WorkerMessage& message,
                                                     const std::stop_token& stop) {
  is_asking_ = true;
  send(message);
  std::unique_lock lock(mutex_);
  answered_.wait(lock, stop, [&] { return answer_.has_value(); });
  is_asking_ = false;
  return std::exchange(answer_, std::nullopt);
}

Requests ControlChannel::take_requests() {
  return {.checkpoint = checkpoint_requested_ && checkpoint_requested_.exchange(false),
          .stop = stop_requested_};
}

std::stop_token ControlChannel::abort() {
  const std::scoped_lock lock(mutex_);
  return abort_.get_token();
}

void ControlChannel::wait_for_abort() {
  std::unique_lock lock(mutex_);
  answered_.wait(lock, abort_.get_token(), [] { return false; });
}

void ControlChannel::watch_backlog(std::function<Backlog()> backlog) {
  const std::scoped_lock lock(mutex_);
  backlog_ = std::move(backlog);
}

void ControlChannel::listen(const std::stop_token& stop) {
  name_helper_thread("control");
  FrameStream orders(duplicate(socket_));
  for (int64_t progress = -1; !stop.stop_requested();) {
    note_hold_up(std::exchange(progress, heartbeat_.progress()) == heartbeat_.progress());
    pollfd interest = orders.interest();
    poll(&interest, 1, kBetweenBeats.count());
    orders.pump();
    while (const std::optional<std::string> frame = orders.next())
      take(decode_supervisor_message(*frame));
    if (!orders.is_open()) _exit(static_cast<int>(Failure::device));  // the supervisor has gone
  }
}

void ControlChannel::note_hold_up(bool is_held_up) {
  std::unique_lock lock(mutex_);
  const Backlog backlog = is_held_up && backlog_ ? backlog_() : Backlog::none;
  lock.unlock();
  heartbeat_.set_backlog(backlog);
  // It is counted coarsely, so that a logger's chatter is not taken for a collective's.
  if (is_held_up && heartbeat_.read().is_waiting()) heartbeat_.set_traffic(tcp_traffic() >> 18);
}

void ControlChannel::take(SupervisorMessage order) {
  std::visit(
      Overloaded{[&](Entry& entry) { store_.learn(entry.key, entry.value); },
                 [&](Requests& requests) {
                   if (requests.checkpoint) checkpoint_requested_ = true;
                   if (requests.stop) stop_requested_ = true;
                 },
                 [&](DumpStacks& wanted) { send(inspect(wanted)); }, [&](Abort&) { take_abort(); },
                 [&](auto& answer) { take_answer(std::move(answer)); }},
      order);
}

void ControlChannel::take_abort() {
  std::unique_lock lock(mutex_);
  answer_.reset();
  const std::stop_source source = abort_;
  lock.unlock();
  source.request_stop();
}

void ControlChannel::take_answer(SupervisorMessage answer) {
  const std::scoped_lock lock(mutex_);
  if (std::holds_alternative<Assignment>(answer)) {
    abort_ = std::stop_source();
    store_.clear();
    checkpoint_requested_ = stop_requested_ = false;
  }
  answer_ = std::move(answer);
  answered_.notify_all();
}

// A worker may also wait for a thread when it waits for its supervisor, its peers or its device.
Stacks ControlChannel::inspect(const DumpStacks& wanted) const {
  const WorkerStatus status = heartbeat_.read();
  const bool is_on_its_own = !is_asking_ && !status.is_waiting() && status.backlog == Backlog::none;
  Stacks stacks{.is_deadlocked = is_on_its_own && is_deadlocked() && !is_asking_ &&
                                 heartbeat_.progress() == status.progress};
  if (stacks.is_deadlocked || !wanted.only_if_deadlocked) stacks.text = describe_stacks();
  return stacks;
}

}  // namespace abreast::engine
