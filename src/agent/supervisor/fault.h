#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"

namespace abreast::engine {

// The one cause of an attempt's end.
struct Cause {
  enum class Kind {
    error,      // a worker said what was wrong
    crashed,    // by a signal of its own making, or an exit without a word
    killed,     // or stopped, from outside
    no_memory,  // in its allocator, or by the kernel
    frozen,
    stuck,
    deadlock,  // among its own threads
    link,
    mismatch,
    host,
  };

  Kind kind = Kind::error;
  std::vector<int> workers;  // the culprit first; none if any device would have done the same
  int64_t step = 0;
  std::string symptom;  // the message, without who and when
  bool in_link_test = false;
  std::optional<int64_t> planned_bytes;
};

class Fault : public Error {
 public:
  Fault(Error error, Cause cause) : Error(std::move(error)), cause_(std::move(cause)) {}

  const Cause& cause() const { return cause_; }

 private:
  Cause cause_;
};

}  // namespace abreast::engine
