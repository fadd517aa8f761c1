#include "runtime/comm/claims.h"

namespace abreast::engine {

bool Claims::take(int border, Side side, int64_t pieces) const {
  const uint64_t one = side == Side::lower ? 1 : 1 << kBits;
  for (uint64_t seen = word(border);;) {
    const uint64_t counts = current(seen);
    if (std::cmp_greater_equal((counts & kMask) + (counts >> kBits & kMask), pieces)) return false;
    if (word(border).compare_exchange_weak(seen, counts + one)) return true;
  }
}

int64_t Claims::taken_by_lower(int border) const {
  return static_cast<int64_t>(current(word(border)) & kMask);
}

}  // namespace abreast::engine
