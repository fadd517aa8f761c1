#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <random>

namespace recipes {

// The standard fixes its engines' numbers but not its distributions', and hosts must agree.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  double between(double low, double high) {
    return low + (high - low) * std::ldexp(static_cast<double>(engine_() >> 11), -53);
  }
  int64_t below(int64_t count) { return static_cast<int64_t>(engine_() % count); }
  // From 1 / most up to most.
  double factor(double most) { return std::pow(most, between(-1, 1)); }

 private:
  std::mt19937_64 engine_;
};

}  // namespace recipes
