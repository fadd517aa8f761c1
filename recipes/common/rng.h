#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <random>

namespace recipes {

// The standard fixes its engines' numbers but not its distributions', and hosts must agree.
class Rng {
 public:
  explicit Rng(uint64_t seed) : engine_(seed) {}

  double uniform(double low, double high) {
    return low + (high - low) * std::ldexp(static_cast<double>(engine_() >> 11), -53);
  }
  int64_t randint(int64_t count) { return static_cast<int64_t>(engine_() % count); }
  // From 1 / most up to most.
  double log_uniform(double most) { return std::pow(most, uniform(-1, 1)); }

 private:
  std::mt19937_64 engine_;
};

}  // namespace recipes
