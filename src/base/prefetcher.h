#pragma once

#include <sched.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <stop_token>
#include <thread>

namespace abreast::engine {

// Makes items 0 to count - 1 on a thread of its own, a few ahead of their use.
template <typename Item>
class Prefetcher {
 public:
  Prefetcher(int64_t count, std::function<Item(int64_t)> make)
      : thread_([this, count, make = std::move(make)](const std::stop_token& stop) {
          // Once woken, it must not push aside the thread that has just taken an item from it.
          const sched_param none{};
          sched_setscheduler(0, SCHED_BATCH, &none);
          for (int64_t index = 0; index < count && wait_for_room(stop); ++index) {
            std::packaged_task<Item()> task([&] { return make(index); });
            task();
            const std::scoped_lock lock(mutex_);
            ready_.push_back(task.get_future());
            changed_.notify_all();
          }
        }) {}

  // The next item, or what making it threw.
  Item next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !ready_.empty(); });
    std::future<Item> item = std::move(ready_.front());
    ready_.pop_front();
    changed_.notify_all();
    return item.get();
  }

  static constexpr size_t kDepth = 2;

 private:
  bool wait_for_room(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, stop, [&] { return ready_.size() < kDepth; });
    return !stop.stop_requested();
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::future<Item>> ready_;
  std::jthread thread_;  // last, so that it stops before the rest is destroyed
};

}  // namespace abreast::engine
