#include "runtime/profiler/hardware.h"

#include <algorithm>

namespace abreast::engine {
namespace {

// What each worker's device has free, by worker. All call it.
std::vector<int64_t> gather_free_bytes(const Job& job, Worker& worker) {
  // A plan may add a communicator for its own devices and one for a stage. Two workers need no more
  // than they have.
  const int64_t more_groups = worker.count > 2 ? 2 : 0;
  if (!worker.device.is_cpu()) {
    worker.memory.release_cache();
    worker.idle_bytes = worker.memory.used_bytes();
  }
  if (job.attempt.topology.has_gpus())
    worker.gather(worker.everyone(), {0});  // some may share a card
  const int64_t own = worker.memory.available_bytes() - more_groups * worker.communicator_bytes;
  std::vector<int64_t> free;
  for (const auto& row : worker.gather(worker.everyone(), {static_cast<double>(own)}))
    free.push_back(std::max<int64_t>(0, static_cast<int64_t>(row[0])));
  return free;
}

// By default a worker may take what its device has free, or its part of that. A GPU cannot swap, so
// there no limit gives it more.
std::vector<int64_t> memory_of(const std::vector<RankInfo>& ranks,
                               const std::vector<int64_t>& free) {
  std::vector<int64_t> bytes;
  for (const RankInfo& info : ranks) {
    const auto shares_memory = [&](const RankInfo& other) {
      return other.host == info.host && other.device.gpu == info.device.gpu &&
             (!info.device.is_gpu() || other.task == info.task);
    };
    const auto first = std::ranges::find_if(ranks, shares_memory) - ranks.begin();
    const int64_t part = free[first] / std::ranges::count_if(ranks, shares_memory);
    const int64_t limit = info.memory_limit > 0 ? info.memory_limit : part;
    bytes.push_back(info.device.is_gpu() ? std::min(limit, free[first]) : limit);
  }
  return bytes;
}

}  // namespace

Hardware find_hardware(const Job& job, Worker& worker) {
  const DeviceConfig& config = job.devices;
  Hardware hardware{.all_cores = config.all_cores};
  for (const RankInfo& info : job.attempt.topology.ranks) {
    hardware.devices.push_back(info.device);
    hardware.hosts.push_back(job.attempt.topology.hosts[info.host].name);
  }
  if (config.profile) return hardware;
  const std::vector<int64_t> free = gather_free_bytes(job, worker);
  hardware.memory_bytes = memory_of(job.attempt.topology.ranks, free);
  hardware.all_cores_memory_bytes =
      config.memory_limits.empty() ? free[0] : std::ranges::max(config.memory_limits);
  return hardware;
}

std::vector<int64_t> memory_left(const Job& job, Worker& worker) {
  return memory_of(job.attempt.topology.ranks, gather_free_bytes(job, worker));
}

}  // namespace abreast::engine
