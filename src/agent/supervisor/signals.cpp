#include "agent/supervisor/signals.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace abreast::engine {
namespace {

std::atomic<int> signal_pipe = -1;
std::atomic<int> stop_signal = 0;
std::atomic<bool> is_spared = false;
std::atomic<bool> is_repeated = false;

// Only Ctrl-C counts twice. Launchers send SIGTERM to the group and to each process too.
void note_signal(int number) {
  const int saved_errno = errno;
  int earlier = 0;
  if (number != SIGCHLD && !stop_signal.compare_exchange_strong(earlier, number) &&
      number == SIGINT) {
    if (!is_spared) _exit(128 + SIGINT);
    is_repeated = true;
  }
  [[maybe_unused]] const ssize_t written = write(signal_pipe, "!", 1);  // a full pipe wakes too
  errno = saved_errno;
}

}  // namespace

std::string signal_name(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

Interrupted::Interrupted(int signal, const std::string& detail)
    : std::runtime_error("interrupted by " + signal_name(signal) + detail), signal_(signal) {}

SignalWatch::SignalWatch() {
  std::tie(reader_, writer_) = make_pipe();
  never_block(writer_);
  signal_pipe = writer_.get();
  stop_signal = 0;
  is_repeated = false;
  struct sigaction action = {};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) {
    sigaction(number, nullptr, &previous_[number]);
    const bool under_nohup = number == SIGHUP && previous_[number].sa_handler == SIG_IGN;
    if (!under_nohup) sigaction(number, &action, nullptr);
  }
}

SignalWatch::~SignalWatch() {
  for (const auto& [number, action] : previous_) sigaction(number, &action, nullptr);
}

void SignalWatch::drain() const {
  for (char byte = 0; read(reader_.get(), &byte, 1) == 1;) continue;
}

std::optional<int> SignalWatch::stop_request() const {
  return stop_signal == 0 ? std::nullopt : std::optional(stop_signal.load());
}

void SignalWatch::spare_process() {
  is_spared = true;
}

bool SignalWatch::is_urgent() {
  return is_repeated;
}

}  // namespace abreast::engine
