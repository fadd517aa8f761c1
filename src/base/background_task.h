#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>

#include "base/file.h"

namespace abreast::engine {

// Work that may block, as a disk or a name server can, on a thread of its own. Its owner need never
// wait for it, so the work must own all that it uses.
class BackgroundTask {
 public:
  using Tick = std::function<void()>;  // which the work calls to show that it is getting on

  explicit BackgroundTask(std::function<void(const Tick&)> work);

  bool is_done() const;
  int64_t ticks() const { return *ticks_; }
  // Becomes ready for poll() when the work is done.
  int descriptor() const { return done_.get(); }
  // Throws what the work threw.
  void finish() { result_.get(); }

 private:
  std::shared_ptr<std::atomic<int64_t>> ticks_ = std::make_shared<std::atomic<int64_t>>(0);
  std::future<void> result_;
  Descriptor done_;
};

}  // namespace abreast::engine
