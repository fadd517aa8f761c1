#include "runtime/profiler/profiler.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "runtime/device/stopwatch.h"
#include "runtime/profiler/link_profiler.h"

namespace abreast::engine {
namespace {

// Devices this close in speed are one kind, and get even shares to begin with. A short measurement
// cannot tell a smaller difference from noise; the run itself can, and rebalances.
constexpr double kAlike = 1.3;

// Calls visit(number) on all that was measured of a kind, in a fixed order.
template <typename Visit>
void for_each_number(DeviceKind& kind, Visit visit) {
  visit(kind.step_seconds);
  visit(kind.update_seconds_per_weight);
  for (auto& [forward, backward, kept, scratch] : kind.nodes) {
    for (std::vector<double>* series : {&forward, &backward, &kept, &scratch}) {
      std::ranges::for_each(*series, std::ref(visit));
    }
  }
}

std::vector<double> numbers_of(DeviceKind kind) {
  std::vector<double> numbers;
  for_each_number(kind, [&](double number) { numbers.push_back(number); });
  return numbers;
}

DeviceKind with_numbers(DeviceKind kind, const std::vector<double>& numbers) {
  auto next = numbers.begin();
  for_each_number(kind, [&](double& number) { number = *next++; });
  return kind;
}

double total_seconds(const DeviceKind& kind) {
  double seconds = 0;
  for (const NodeCost& node : kind.nodes)
    seconds += node.forward_seconds.back() + node.backward_seconds.back();
  return seconds;
}

// How much of its core a worker gets while all of them, and any other process, want theirs.
double share_of_core(c10::Device device) {
  if (!device.is_cpu() || at::get_num_threads() > 1) return 1;
  const double wall_start = wall_seconds(device);
  const double work_start = work_seconds(device);
  double wall = 0;
  while (wall < 0.08) wall = wall_seconds(device) - wall_start;
  const double share = (work_seconds(device) - work_start) / wall;
  // Threads that compete get equal turns, so the truth is one over a whole number.
  return 1 / std::max(1.0, std::round(1 / std::max(share, 0.01)));
}

void group_into_kinds(const Hardware& hardware, const DeviceKind& pattern,
                      const std::vector<std::vector<double>>& rows, Profile& profile) {
  std::vector<std::vector<size_t>> members;
  for (size_t id = 0; id < rows.size(); ++id) {
    const auto is_alike = [&](const std::vector<size_t>& group) {
      const size_t other = group.front();
      const double ratio = total_seconds(with_numbers(pattern, rows[id])) /
                           total_seconds(with_numbers(pattern, rows[other]));
      // With less memory, a device may have been unable to run what the other could.
      const double room = static_cast<double>(hardware.memory_bytes[id]) /
                          static_cast<double>(hardware.memory_bytes[other]);
      return hardware.devices[id].is_gpu() == hardware.devices[other].is_gpu() &&
             std::max({ratio, 1 / ratio, room, 1 / room}) < kAlike;
    };
    auto group = std::ranges::find_if(members, is_alike);
    if (group == members.end()) group = members.emplace(group);
    group->push_back(id);
    profile.devices[id].kind = static_cast<int>(group - members.begin());
  }
  for (const std::vector<size_t>& group : members) {
    std::vector<double> mean(rows.front().size());
    for (const size_t id : group) {
      for (size_t i = 0; i < mean.size(); ++i)
        mean[i] += rows[id][i] / static_cast<double>(group.size());
    }
    profile.kinds.push_back(with_numbers(pattern, mean));
    profile.kinds.back().name = fmt::format("like device {}", group.front());
  }
}

// The first worker borrows all the cores, while the others sleep in the gather.
void add_all_cores(const Workload& workload, const Hardware& hardware, const Worker& worker,
                   Profile& profile) {
  DeviceKind kind = profile.kinds.front();
  if (worker.id == 0) {
    use_cores(hardware.all_cores->cores);
    worker.limit_memory(tensor_budget(hardware.all_cores_memory_bytes));
    kind = profile_nodes(workload, worker.device, worker.memory, hardware.all_cores_memory_bytes);
    worker.limit_memory(tensor_budget(hardware.memory_bytes.front()));
    use_cores(hardware.devices.front().cores);
  }
  kind = with_numbers(kind, worker.gather(worker.everyone(), numbers_of(kind)).front());
  kind.name = "all cores";
  profile.devices.back().kind = static_cast<int>(profile.kinds.size());
  // Threads wait for each other at every operation, so the slowest core sets their pace.
  profile.devices.back().speed =
      std::ranges::min(profile.devices, {}, &ProfiledDevice::speed).speed;
  profile.kinds.push_back(kind);
}

}  // namespace

Profile bare_profile(const Hardware& hardware) {
  Profile profile;

  for (size_t id = 0; id < hardware.devices.size(); ++id) {
    profile.devices.push_back({.name = hardware.devices[id].name(),
                               .host = hardware.hosts[id],
                               .memory_bytes = hardware.memory_bytes[id]});
  }
  if (hardware.all_cores) {
    profile.devices.push_back({.name = hardware.all_cores->name(),
                               .host = hardware.hosts.front(),
                               .memory_bytes = hardware.all_cores_memory_bytes,
                               .is_all_cores = true});
  }
  return profile;
}

Profile measure_profile(const Workload& workload, const Hardware& hardware, const Worker& worker) {
  Profile profile = bare_profile(hardware);
  const Group everyone = worker.everyone();
  const int64_t least_memory = std::ranges::min(hardware.memory_bytes);
  // A network may be a hundred times slower than a bus.
  const int64_t message_bytes = has_several_hosts(profile) ? 1 << 20 : 4 << 20;
  profile_links(worker, std::min(least_memory / 8, message_bytes), profile);

  const auto speeds =
      worker.gather(everyone, {worker.count > 1 ? share_of_core(worker.device) : 1});
  for (int id = 0; id < worker.count; ++id) profile.devices[id].speed = speeds[id][0];
  const DeviceKind mine =
      profile_nodes(workload, worker.device, worker.memory, hardware.memory_bytes[worker.id]);
  group_into_kinds(hardware, mine, worker.gather(everyone, numbers_of(mine)), profile);
  if (hardware.all_cores) add_all_cores(workload, hardware, worker, profile);
  worker.memory.release_cache();
  worker.memory.reset_peak();
  return profile;
}

std::vector<int64_t> sizes_to_profile(int64_t batch_size, int devices) {
  std::set<int64_t> sizes{batch_size, divide_up(batch_size, devices)};
  // Beyond a small batch too, to tell at what size an idle device would pay.
  for (int64_t size = 1; size <= std::max<int64_t>(batch_size, 256); size *= 4) {
    const auto is_near = [&](int64_t other) { return other < 2 * size && size < 2 * other; };
    if (std::ranges::none_of(sizes, is_near)) sizes.insert(size);
  }
  return {sizes.begin(), sizes.end()};
}

}  // namespace abreast::engine
