#include "runtime/comm/shared_region.h"

#include <hwy/cache_control.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/comm/communicator.h"

namespace abreast::engine {
namespace {

// std::atomic::wait works only within one process.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

void Futex::wait_until(const std::function<bool()>& ready, std::chrono::microseconds spin) {
  const auto spin_end = std::chrono::steady_clock::now() + spin;
  while (std::chrono::steady_clock::now() < spin_end) {
    if (ready()) return;
    hwy::Pause();
  }
  // Either the waker sees the flag, or ready() sees what the waker did before it looked.
  for (asleep_ = 1; !ready(); asleep_ = 1) futex(asleep_, FUTEX_WAIT, 1);
  asleep_ = 0;
}

void Futex::ring() {
  if (asleep_ != 0 && asleep_.exchange(0) != 0) futex(asleep_, FUTEX_WAKE, 1);
}

int64_t SharedRegion::Dimensions::bytes() const {
  return ranks * static_cast<int64_t>(sizeof(Seat) + ranks * (sizeof(Pipe::Counts) + pipe_bytes));
}

SharedRegion::SharedRegion(int file, int rank, Dimensions dimensions, std::stop_token abort)
    : mapping_(file, Mapping::Access::write),
      rank_(rank),
      dimensions_(dimensions),
      abort_(std::move(abort)),
      wake_on_abort_(abort_, [this] { seat(rank_).barrier_futex.ring(); }) {}

SharedRegion::Pipe SharedRegion::pipe(int from, int to) const {
  const auto [ranks, pipe_bytes] = dimensions_;
  char* start = reinterpret_cast<char*>(&seat(ranks)) +
                (from * ranks + to) * (sizeof(Pipe::Counts) + pipe_bytes);
  return {*reinterpret_cast<Pipe::Counts*>(start),
          {start + sizeof(Pipe::Counts), static_cast<size_t>(pipe_bytes)}};
}

bool SharedRegion::meet(uint64_t purpose) {
  seat(rank_).purposes[round_ % 2] = purpose;
  barrier();
  for (int rank = 0; rank < dimensions_.ranks; ++rank) {
    if (seat(rank).purposes[round_ % 2] != purpose) return false;
  }
  return true;
}

void SharedRegion::barrier() {
  const int64_t count = ++seat(rank_).barriers;
  int arrived = 0;
  const auto all_arrived = [&] {
    while (arrived < dimensions_.ranks && seat(arrived).barriers >= count) ++arrived;
    return arrived == dimensions_.ranks;
  };
  // The last to arrive sees all the others, so only it needs to wake them.
  if (all_arrived()) {
    for (int rank = 0; rank < dimensions_.ranks; ++rank) seat(rank).barrier_futex.ring();
    return;
  }
  seat(rank_).barrier_futex.wait_until([&] { return all_arrived() || abort_.stop_requested(); },
                                       std::chrono::microseconds(200));
  if (!all_arrived()) throw Aborted();
}

}  // namespace abreast::engine
