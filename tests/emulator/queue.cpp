// Streams and events. A card has one queue for all its streams, and is as slow as a card could be:
// it gets no further than the host has waited for. Only an event that is polled passes in the end.

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <deque>
#include <mutex>

#include "ledger.h"
#include "runtime.h"

// NOLINTBEGIN(readability-identifier-naming): CUDA's headers name these
struct CUstream_st {
  int card = 0;
};

struct CUevent_st {
  int card = 0;
  int64_t place = 0;
  std::chrono::steady_clock::time_point time;
};
// NOLINTEND(readability-identifier-naming)

namespace emulator {
namespace {

constexpr std::chrono::milliseconds kLag{50};

class Queue {
 public:
  void add_work() {
    const std::scoped_lock lock(mutex_);
    ++queued_;
  }

  // An event comes after all that is queued.
  int64_t end() {
    const std::scoped_lock lock(mutex_);
    return queued_;
  }

  void add_copy(void* to, const void* from, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    copies_.push_back({queued_, to, std::string(static_cast<const char*>(from), bytes)});
    std::memset(to, 0xff, bytes);
  }

  void wedge() {
    const std::scoped_lock lock(mutex_);
    wedged_at_ = std::min(wedged_at_, ++queued_);
  }

  bool is_wedged() {
    const std::scoped_lock lock(mutex_);
    return wedged_at_ <= queued_;
  }

  bool has_passed(const CUevent_st& event) {
    const std::scoped_lock lock(mutex_);
    if (event.place < wedged_at_ && std::chrono::steady_clock::now() - event.time > kLag)
      finish(event.place);
    return event.place <= finished_;
  }

  // With no place, for all that is queued.
  void wait(std::optional<int64_t> place = {}) {
    if (is_capturing()) report_violation("the host waited for the card during a capture");
    std::unique_lock lock(mutex_);
    const int64_t last = place.value_or(queued_);
    count(Counter::waits);
    if (last == queued_) count(Counter::drains);
    if (last < wedged_at_) {
      finish(last);
      return;
    }
    lock.unlock();
    while (true) pause();
  }

 private:
  struct Copy {
    int64_t place;
    void* to;
    std::string bytes;
  };

  void finish(int64_t place) {
    finished_ = std::max(finished_, place);
    for (; !copies_.empty() && copies_.front().place <= finished_; copies_.pop_front())
      std::memcpy(copies_.front().to, copies_.front().bytes.data(), copies_.front().bytes.size());
  }

  std::mutex mutex_;
  int64_t queued_ = 0;
  int64_t finished_ = 0;
  int64_t wedged_at_ = INT64_MAX;
  std::deque<Copy> copies_;
};

Queue& queue_of(int card) {
  static auto* const queues = new std::array<Queue, 16>;
  return queues->at(card);
}

template <typename Handle>
cudaError_t make_on_card(Handle** handle) {
  const cudaError_t status = use_card();
  if (status == cudaSuccess) *handle = new Handle{current_card()};
  return status;
}

}  // namespace

int card_of(cudaStream_t stream) {
  const bool is_default =
      stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? current_card() : stream->card;
}

void enqueue() {
  queue_of(current_card()).add_work();
}

void copy_in_background(void* to, const void* from, size_t bytes) {
  queue_of(current_card()).add_copy(to, from, bytes);
}

void wedge(int card) {
  queue_of(card).wedge();
}

bool is_wedged(int card) {
  return queue_of(card).is_wedged();
}

void wait_for_card() {
  queue_of(current_card()).wait();
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
EMULATE(cudaStreamDestroy, 0)
EMULATE(cudaStreamWaitEvent, 0)
EMULATE(cudaThreadExchangeStreamCaptureMode, 0)

cudaError_t cudaDeviceSynchronize() {
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  std::tie(*least, *greatest) = std::pair(0, -5);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return make_on_card(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int) {
  return make_on_card(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const cudaError_t status = use_card();
  if (status == cudaSuccess) queue_of(card_of(stream)).wait();
  return status;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return is_wedged(card_of(stream)) ? cudaErrorNotReady : cudaStreamSynchronize(stream);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return make_on_card(event);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return make_on_card(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->card != card_of(stream)) {
    report_violation(fmt::format("wrong card: an event of card {} was recorded on card {}",
                                 event->card, card_of(stream)));
    return noted(cudaErrorInvalidResourceHandle);
  }
  event->place = queue_of(event->card).end();
  event->time = std::chrono::steady_clock::now();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return queue_of(event->card).has_passed(*event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  queue_of(event->card).wait(event->place);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) != cudaSuccess || cudaEventQuery(end) != cudaSuccess)
    return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
