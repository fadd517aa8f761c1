#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>

#include "runtime/comm/communicator.h"
#include "runtime/comm/shared_region.h"

namespace abreast::engine {

// A CPU tensor's bytes.
std::span<char> bytes_of(const at::Tensor& tensor);

// Carries tensors through a region's pipes. What fits goes at once. A thread moves the rest as the
// peers make room or send, so a transfer gets on while its worker computes or sits in a collective.
class P2PThread {
 public:
  P2PThread(const SharedRegion& region, int rank) : region_(region), rank_(rank) {}
  P2PThread(const P2PThread&) = delete;
  P2PThread& operator=(const P2PThread&) = delete;
  ~P2PThread();

  Work exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives);
  // How much of its outgoing pipes it has touched.
  int64_t touched_bytes() const;

 private:
  struct PendingTransfer {
    at::Tensor tensor;
    std::span<char> left;
    std::shared_ptr<size_t> unfinished;  // of its exchange
  };
  using Lane = std::pair<int, bool>;  // the peer, and whether we send

  // These two need the mutex. They return whether anything moved.
  bool move_all();
  bool move(Lane lane, PendingTransfer& transfer);

  const SharedRegion& region_;
  int rank_;
  mutable std::mutex mutex_;
  std::condition_variable_any delivered_;
  std::map<Lane, std::deque<PendingTransfer>> lanes_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace abreast::engine
