#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <utility>

namespace abreast::engine {

// Lets the ranks on both sides of a border take pieces of work that lie between them, without
// waiting for each other. Border r is between ranks r and r + 1.
class Claims {
 public:
  enum class Side { lower, upper };
  // A border's two words in shared memory, which rounds use in turn.
  using Words = std::function<std::atomic<uint64_t>*(int border)>;

  explicit Claims(Words words) : words_(std::move(words)) {}

  // All ranks call this, with a collective between one call and the next.
  void begin_round() { ++round_; }
  // Takes a piece, unless the two sides have taken that many in this round.
  bool take(int border, Side side, int64_t pieces) const;
  // How many the lower side has taken. It is final once a take() has failed, or after a collective.
  int64_t taken_by_lower(int border) const;

 private:
  // A word has the round, the upper side's count and the lower side's.
  static constexpr int kBits = 12;
  static constexpr uint64_t kMask = (1 << kBits) - 1;

  std::atomic<uint64_t>& word(int border) const { return words_(border)[round_ % 2]; }
  uint64_t current(uint64_t word) const {
    return word >> 2 * kBits == round_ ? word : round_ << 2 * kBits;
  }

  Words words_;
  uint64_t round_ = 0;
};

}  // namespace abreast::engine
