#pragma once

#include <cstdint>
#include <functional>

#include "base/shape.h"

namespace abreast::engine {

// A fixed division of [0, total) among a CPU device's threads. It depends only on their number, so
// sums over the parts repeat bit for bit.
class Parts {
 public:
  Parts(int64_t total, int64_t least_size);

  int64_t count() const { return count_; }
  void run(const std::function<void(int64_t part, Range range)>& work) const;

 private:
  int64_t total_;
  int64_t count_;
};

}  // namespace abreast::engine
