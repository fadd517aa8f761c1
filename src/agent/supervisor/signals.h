#pragma once

#include <csignal>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>

#include "base/file.h"

namespace abreast::engine {

// "SIGTERM"
std::string signal_name(int signal);

// A signal asked the job to stop.
class Interrupted : public std::runtime_error {
 public:
  // `detail` follows "interrupted by SIGTERM".
  explicit Interrupted(int signal, const std::string& detail = "");

  int signal() const { return signal_; }

 private:
  int signal_;
};

// While it lives, a child's end and a request to stop make a descriptor readable. Ctrl-C after such
// a request ends the process there and then, and its workers with it. Signals belong to the whole
// process, so there can be only one of these at a time.
class SignalWatch {
 public:
  SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  // For a process that has more to lose than the job, as a notebook has: from now on, the second
  // Ctrl-C only makes the request urgent.
  static void spare_process();
  static bool is_urgent();

  int descriptor() const { return reader_.get(); }
  void drain() const;
  // The first signal that asked us to stop, if one has.
  std::optional<int> stop_request() const;

 private:
  Descriptor reader_;
  Descriptor writer_;
  std::map<int, struct sigaction> previous_;
};

}  // namespace abreast::engine
