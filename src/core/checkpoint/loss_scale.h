#pragma once

#include <algorithm>
#include <cstdint>

namespace abreast::engine {

// What the loss is multiplied by, to keep small gradients within float16 (Micikevicius and others,
// 2018). It halves after an overflow, and doubles after a run of steps without one.
struct LossScale {
  double factor = 32768;
  int64_t good_steps = 0;

  void follow(bool has_overflowed, int64_t growth_steps) {
    good_steps = has_overflowed ? 0 : (good_steps + 1) % growth_steps;
    if (good_steps == 0) factor = std::clamp(has_overflowed ? factor / 2 : factor * 2, 1.0, 0x1p60);
  }
};

}  // namespace abreast::engine
