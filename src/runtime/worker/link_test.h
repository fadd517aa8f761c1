#pragma once

#include "runtime/worker/worker.h"

namespace abreast::engine {

// Values came through, but not those that were sent.
class CorruptLink : public Error {
 public:
  CorruptLink(int other_end, const std::string& message)
      : Error(Failure::device, "{}", message), other_end_(other_end) {}

  int other_end() const { return other_end_; }  // -1 if it was a collective

 private:
  int other_end_;
};

// Passes known values between each pair of workers, and then through a collective, and checks
// them. All workers call it, and it returns in none before all have checked. The deadline is the
// supervisor's. Transports treat small and large messages differently, so it sends one number, and
// then `large_bytes`.
LinksPassed test_links(const Worker& worker, int64_t large_bytes);

// The same for `abreast doctor`, at many sizes, each of which it also times.
void sweep_links(const Job& job, const Worker& worker);

}  // namespace abreast::engine
