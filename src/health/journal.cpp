#include "health/journal.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "base/error.h"

namespace abreast {
namespace {

// The last entries that one writer made. An entry counts only once it is whole, and a reader drops
// any that the writer may have come round to meanwhile. So neither ever waits for the other.
template <typename Entry, int64_t kRoom>
class Log {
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

}  // namespace

struct Journal::Page {
  std::atomic<int64_t> heartbeats;
  std::atomic<Backlog> backlog;
  std::atomic<double> step_seconds;
  Log<Doing, 16> doings;
  Log<CommCall, 64> collectives;
};

Descriptor Journal::make_file() {
  Descriptor file = anonymous_file("abreast-journal");
  check_system(ftruncate(file.get(), sizeof(Page)), "ftruncate");
  return file;
}

Journal::Page& Journal::page() const {
  return *reinterpret_cast<Page*>(mapping_.data());
}

void Journal::enter(Phase phase, std::string_view subject) {
  Doing doing{.step = doing_.step, .phase = phase};
  subject.copy(doing.subject.data(), doing.subject.size());
  enter(doing);
}

void Journal::enter(const Doing& doing) {
  page().doings.push(doing_ = doing);
  if (observer_) observer_(doing_);
}

void Journal::begin_collective(const CommCall& call) {
  page().collectives.push(call);
}

void Journal::set_step_seconds(double seconds) {
  page().step_seconds.store(seconds, std::memory_order_relaxed);
}

void Journal::beat(Backlog backlog) {
  page().backlog = backlog;
  ++page().heartbeats;
}

int64_t Journal::progress() const {
  return page().doings.count();
}

Vitals Journal::read() const {
  Vitals vitals{.heartbeats = page().heartbeats,
                .progress = progress(),
                .step_seconds = page().step_seconds,
                .backlog = page().backlog};
  for (const Doing& doing : page().doings.last(1)) vitals.doing = doing;
  vitals.collectives = page().collectives.last(32);
  return vitals;
}

}  // namespace abreast
