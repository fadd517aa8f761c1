#include "runtime/comm/p2p_thread.h"

#include <algorithm>
#include <cstring>

#include "base/helper_thread.h"

namespace abreast::engine {

std::span<char> bytes_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu()) throw internal_error("shared memory carries only CPU tensors");
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

P2PThread::~P2PThread() {
  stopping_ = true;
  region_.pipe_futex(rank_).ring();
  if (thread_.joinable()) thread_.join();
}

Work P2PThread::exchange(const std::vector<Transfer>& sends,
                         const std::vector<Transfer>& receives) {
  const auto unfinished = std::make_shared<size_t>(sends.size() + receives.size());
  const std::scoped_lock lock(mutex_);
  for (const bool sending : {true, false}) {
    for (const auto& [peer, tensor] : sending ? sends : receives) {
      lanes_[{peer, sending}].push_back({tensor, bytes_of(tensor), unfinished});
    }
  }
  move_all();
  if (!thread_.joinable()) {
    thread_ = std::thread([this] {
      name_helper_thread("p2p");
      // It shares its worker's core, so it must not spin.
      region_.pipe_futex(rank_).wait_until(
          [&] {
            const std::scoped_lock moving(mutex_);
            if (move_all()) delivered_.notify_all();
            return stopping_.load();
          },
          {});
    });
  }
  return Work([this, unfinished] {
    std::unique_lock waiting(mutex_);
    if (!delivered_.wait(waiting, region_.abort(), [&] { return *unfinished == 0; }))
      throw Aborted();
  });
}

bool P2PThread::move_all() {
  bool moved = false;
  for (auto& [lane, parcels] : lanes_) {
    while (!parcels.empty() && move(lane, parcels.front())) {
      moved = true;
      if (!parcels.front().left.empty()) continue;
      --*parcels.front().unfinished;
      parcels.pop_front();
    }
  }
  return moved;
}

bool P2PThread::move(Lane lane, PendingTransfer& transfer) {
  const auto [peer, sending] = lane;
  const auto [counts, ring] = sending ? region_.pipe(rank_, peer) : region_.pipe(peer, rank_);
  std::atomic<int64_t>& position = sending ? counts.written : counts.read;
  const int64_t filled = counts.written - counts.read;
  const std::span<char> place = ring.subspan(position % std::ssize(ring));
  // It copies a slot's worth at a time, so that the peer can begin while the data is still in the
  // cache.
  const auto count =
      std::min<int64_t>({sending ? std::ssize(ring) - filled : filled, std::ssize(place),
                         std::ssize(transfer.left), SharedRegion::kSlotBytes});
  if (count == 0) return false;
  sending ? std::memcpy(place.data(), transfer.left.data(), count)
          : std::memcpy(transfer.left.data(), place.data(), count);
  position += count;
  region_.pipe_futex(peer).ring();
  transfer.left = transfer.left.subspan(count);
  return true;
}

int64_t P2PThread::touched_bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t bytes = 0;
  for (const auto& [lane, parcels] : lanes_) {
    if (!lane.second) continue;
    const auto [counts, ring] = region_.pipe(rank_, lane.first);
    bytes += std::min<int64_t>(counts.written, std::ssize(ring));
  }
  return bytes;
}

}  // namespace abreast::engine
