#include "base/background_task.h"

#include <unistd.h>

#include <thread>

namespace abreast::engine {

BackgroundTask::BackgroundTask(std::function<void(const Tick&)> work) {
  std::packaged_task<void()> task(
      [work = std::move(work), ticks = ticks_] { work([&] { ++*ticks; }); });
  result_ = task.get_future();
  auto [reader, writer] = make_pipe();
  done_ = std::move(reader);
  // The thread closes the pipe as it ends.
  std::thread([task = std::move(task), writer = std::move(writer)]() mutable { task(); }).detach();
}

bool BackgroundTask::is_done() const {
  return result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace abreast::engine
