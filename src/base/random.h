#pragma once

#include <cstdint>
#include <string_view>

namespace abreast::engine {

// Random numbers without state: each is a function of a key and an index, so any worker can draw
// any part of a stream and get what one device would. The mixer is SplitMix64's (Steele, Lea and
// Flood, 2014).
class RandomKey {
 public:
  constexpr RandomKey() = default;
  explicit constexpr RandomKey(uint64_t seed) : key_(mix(seed)) {}

  // Independent streams.
  constexpr RandomKey with(int64_t index) const { return RandomKey(bits(index)); }
  constexpr RandomKey with(std::string_view name) const {
    RandomKey key = *this;
    for (const char c : name) key = key.with(static_cast<unsigned char>(c));
    return key;
  }

  constexpr uint64_t bits(int64_t index) const {
    return mix(key_ + 0x9e3779b97f4a7c15 * (static_cast<uint64_t>(index) + 1));
  }

  // In the open interval (0, 1).
  constexpr double uniform(int64_t index) const {
    return (static_cast<double>(bits(index) >> 12) + 0.5) * 0x1p-52;
  }

 private:
  static constexpr uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  uint64_t key_ = 0;
};

}  // namespace abreast::engine
