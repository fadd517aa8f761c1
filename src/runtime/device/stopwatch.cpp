#include "runtime/device/stopwatch.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <ctime>

#include "runtime/device/activity_clock.h"

namespace abreast::engine {
namespace {

double read(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

double wall_seconds(c10::Device device) {
  if (!device.is_cpu()) record_event(device).synchronize();
  return read(CLOCK_MONOTONIC);
}

double work_seconds(c10::Device device) {
  const bool is_one_core = device.is_cpu() && at::get_num_threads() == 1;
  return is_one_core ? read(CLOCK_THREAD_CPUTIME_ID) : wall_seconds(device);
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace abreast::engine
