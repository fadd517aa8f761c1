#pragma once

#include <bit>
#include <vector>

namespace abreast::engine {

// Rounds in which workers meet two by two: in round r, worker w meets w ^ r, if there is one. Up to
// `most` workers, every pair meets. With more, each meets its near neighbours and a few far ones.
inline std::vector<int> pairing_rounds(int workers, int most) {
  std::vector<int> rounds;
  for (unsigned round = 1; round < std::bit_ceil(static_cast<unsigned>(workers)); ++round) {
    if (workers <= most || round < 8 || std::has_single_bit(round)) {
      rounds.push_back(static_cast<int>(round));
    }
  }
  return rounds;
}

}  // namespace abreast::engine
