#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <random>

namespace recipes {

// Generates the same random numbers on every host. The standard distributions are not used, because
// their results differ between standard libraries.
class Rng {
 public:
  explicit Rng(uint64_t seed) : engine_(seed) {}

  double uniform(double low, double high) {
    return low + (high - low) * std::ldexp(static_cast<double>(engine_() >> 11), -53);
  }
  int64_t randint(int64_t count) { return static_cast<int64_t>(engine_() % count); }
  // Returns a factor between 1 / `most` and `most`.
  double log_uniform(double most) { return std::pow(most, uniform(-1, 1)); }

 private:
  std::mt19937_64 engine_;
};

}  // namespace recipes
