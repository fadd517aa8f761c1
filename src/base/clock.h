#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace abreast::engine {

using Seconds = std::chrono::duration<double>;

// The time for which its owner has been awake. An owner reads it several times a second, so a long
// gap means that the job was suspended, or the machine too busy to run it. That is nobody's fault,
// and brings no deadline nearer.
class WakeClock {
 public:
  Seconds now() {
    const auto real = std::chrono::steady_clock::now();
    return awake_ += std::min<Seconds>(real - std::exchange(last_, real), kLongestGap);
  }

 private:
  static constexpr Seconds kLongestGap{0.3};

  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Seconds awake_{0};
};

}  // namespace abreast::engine
