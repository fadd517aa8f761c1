#include "core/job/heartbeat.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "base/error.h"

namespace abreast::engine {

// The last entries that one writer made. An entry counts only once it is whole, and a reader drops
// any that the writer may have come round to meanwhile. So neither ever waits for the other.
template <typename Entry, int64_t kRoom>
class RingLog {
 public:
  void push(const Entry& entry) {
    const int64_t count = count_.load(std::memory_order_relaxed);
    const auto words = std::bit_cast<Words>(entry);
    for (size_t i = 0; i < words.size(); ++i) {
      entries_[count % kRoom][i].store(words[i], std::memory_order_release);
    }
    count_.store(count + 1, std::memory_order_release);
  }

  int64_t count() const { return count_; }
  void clear() { count_ = 0; }

  std::vector<Entry> last(int64_t wanted) const {
    const int64_t end = count_;
    const int64_t begin = std::max<int64_t>(0, end - wanted);
    std::vector<Entry> entries;
    for (int64_t index = begin; index < end; ++index) {
      Words words{};
      std::ranges::copy(entries_[index % kRoom], words.begin());
      if (count_ - index < kRoom) entries.push_back(std::bit_cast<Entry>(words));
    }
    return entries;
  }

 private:
  using Words = std::array<uint64_t, sizeof(Entry) / sizeof(uint64_t)>;

  std::atomic<int64_t> count_;
  std::array<std::array<std::atomic<uint64_t>, std::tuple_size_v<Words>>, kRoom> entries_;
};

struct Heartbeat::Page {
  std::atomic<int64_t> heartbeats;
  std::atomic<int> beating_thread;
  std::atomic<Backlog> backlog;
  std::atomic<int64_t> traffic;
  std::atomic<double> step_seconds;
  RingLog<PhaseInfo, 16> phases;
  RingLog<CommCall, 64> collectives;
};

Descriptor Heartbeat::make_file() {
  Descriptor file = anonymous_file("abreast-journal");
  check_system(ftruncate(file.get(), sizeof(Page)), "ftruncate");
  return file;
}

Heartbeat::Page& Heartbeat::page() const {
  return *reinterpret_cast<Page*>(mapping_.data());
}

void Heartbeat::enter(Phase phase, std::string_view subject) {
  PhaseInfo phase_info{.step = phase_info_.step, .phase = phase};
  subject.copy(phase_info.subject.data(), phase_info.subject.size());
  enter(phase_info);
}

void Heartbeat::enter(const PhaseInfo& phase_info) {
  page().phases.push(phase_info_ = phase_info);
  if (observer_) observer_(phase_info_);
}

void Heartbeat::begin_collective(const CommCall& call) {
  page().collectives.push(call);
}

void Heartbeat::set_step_seconds(double seconds) {
  page().step_seconds.store(seconds, std::memory_order_relaxed);
}

void Heartbeat::reset() {
  page().collectives.clear();
  set_step_seconds(0);
  enter(PhaseInfo());
}

void Heartbeat::beat() {
  page().beating_thread = gettid();
  ++page().heartbeats;
}

void Heartbeat::set_backlog(Backlog backlog) {
  page().backlog = backlog;
}

void Heartbeat::set_traffic(int64_t traffic) {
  page().traffic = traffic;
}

int Heartbeat::beating_thread() const {
  return page().beating_thread;
}

int64_t Heartbeat::progress() const {
  return page().phases.count();
}

WorkerStatus Heartbeat::read() const {
  WorkerStatus status{.heartbeats = page().heartbeats,
                      .progress = progress(),
                      .traffic = page().traffic,
                      .step_seconds = page().step_seconds,
                      .backlog = page().backlog};
  for (const PhaseInfo& phase_info : page().phases.last(1)) status.phase_info = phase_info;
  status.collectives = page().collectives.last(32);
  return status;
}

}  // namespace abreast::engine
