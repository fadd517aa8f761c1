#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <stop_token>

#include "base/file.h"

namespace abreast::engine {

// Wakes a thread of another process. Whoever changes what a waiter's test reads must then ring.
class Futex {
 public:
  void wait_until(const std::function<bool()>& ready, std::chrono::microseconds spin);
  void ring();

 private:
  alignas(64) std::atomic<uint32_t> asleep_;  // a futex
};

// The memory that a group of processes on one host shares. Pages cost nothing until touched.
class SharedRegion {
 public:
  static constexpr int64_t kSlotBytes = 128 << 10;  // stays in a core's own cache

  struct Dimensions {
    int ranks = 0;
    int64_t pipe_bytes = 0;  // a multiple of 64

    int64_t bytes() const;
  };

  // A ring of bytes on their way from one rank to another. Both counts only grow.
  struct Pipe {
    struct Counts {
      alignas(64) std::atomic<int64_t> written;
      alignas(64) std::atomic<int64_t> read;
    };

    Counts& counts;
    std::span<char> ring;
  };

  // `file` has dimensions.bytes() bytes, all zero before the first rank maps it.
  SharedRegion(int file, int rank, Dimensions dimensions, std::stop_token abort = {});

  const std::stop_token& abort() const { return abort_; }

  // Where a rank offers data in this round. Rounds alternate between two slots, so a rank may fill
  // its next one while slower ranks still read the last.
  char* slot(int rank) const { return seat(rank).slots[round_ % 2]; }
  void next_round() { ++round_; }
  // Spins briefly, because a peer on another core is usually close, and then sleeps, because it
  // may need this one.
  void barrier();
  // The first barrier of a round. Returns whether all ranks came to it with the same `purpose`.
  bool meet(uint64_t purpose);

  Pipe pipe(int from, int to) const;
  Futex& pipe_futex(int rank) const { return seat(rank).pipe_futex; }
  std::atomic<uint64_t>* claims(int rank) const { return seat(rank).claims; }

 private:
  struct Seat {
    alignas(64) std::atomic<int64_t> barriers;
    uint64_t purposes[2];
    Futex barrier_futex;
    Futex pipe_futex;
    alignas(64) std::atomic<uint64_t> claims[2];
    alignas(64) char slots[2][kSlotBytes];
  };

  Seat& seat(int rank) const { return reinterpret_cast<Seat*>(mapping_.data())[rank]; }

  Mapping mapping_;
  int rank_;
  Dimensions dimensions_;
  int64_t round_ = 0;
  std::stop_token abort_;
  std::stop_callback<std::function<void()>> wake_on_abort_;
};

}  // namespace abreast::engine
