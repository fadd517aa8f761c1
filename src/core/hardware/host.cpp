#include "core/hardware/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <map>

#include "base/error.h"
#include "base/shape.h"
#include "base/text.h"
#include "core/hardware/device.h"

namespace abreast::engine {
namespace {

std::vector<Path> entries(const Path& folder) {
  std::error_code unreadable;
  return {std::filesystem::directory_iterator(folder, unreadable), {}};
}

// The folders whose limits bind this process: its own cgroup and every one above it, in version 2
// and in version 1's hierarchy for `controller`.
std::vector<Path> cgroup_folders(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  for (const std::string& line : split(read_word(root / "proc/self/cgroup"), '\n')) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() < 3) continue;
    Path folder = root / "sys/fs/cgroup";
    if (!fields[1].empty()) {
      if (std::ranges::count(split(fields[1], ','), controller) == 0) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const Path& part : Path(fields[2]).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

// The number after `key` at the start of a line.
std::optional<int64_t> read_entry(const Path& path, std::string_view key) {
  for (const std::string& line : split(read_word(path), '\n')) {
    if (!line.starts_with(key)) continue;
    return parse_number<int64_t>(split(trim(line.substr(key.size())), ' ').front());
  }
  return std::nullopt;
}

int64_t core_quota(const Path& root) {
  int64_t cores = INT_MAX;
  for (const Path& folder : cgroup_folders(root, "cpu")) {
    std::vector<std::string> limit = split(read_word(folder / "cpu.max"), ' ');
    if (limit.size() != 2) {
      limit = {read_word(folder / "cpu.cfs_quota_us"), read_word(folder / "cpu.cfs_period_us")};
    }
    const int64_t quota = parse_number<int64_t>(limit[0]).value_or(0);
    const int64_t period = parse_number<int64_t>(limit[1]).value_or(0);
    if (quota > 0 && period > 0) cores = std::min(cores, divide_up(quota, period));
  }
  return cores;
}

}  // namespace

std::string read_word(const Path& path) {
  return std::string(trim(read_text(path).value_or("")));
}

Host Host::current() {
  cpu_set_t affinity;
  check_system(sched_getaffinity(0, sizeof affinity, &affinity), "sched_getaffinity");
  Host host;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &affinity)) host.allowed_cores.push_back(core);
  }
  return host;
}

// The kernel grants what the cgroup's set of cores allows.
Host Host::unbound() {
  cpu_set_t given;
  cpu_set_t all;
  std::memset(&all, 0xff, sizeof all);
  check_system(sched_getaffinity(0, sizeof given, &given), "sched_getaffinity");
  check_system(sched_setaffinity(0, sizeof all, &all), "sched_setaffinity");
  const Host host = current();
  check_system(sched_setaffinity(0, sizeof given, &given), "sched_setaffinity");
  return host;
}

std::vector<int> Host::worker_cores() const {
  std::vector<int> cores = physical_cores();
  cores.resize(std::min<int64_t>(std::ssize(cores), core_quota(root)));
  return cores;
}

int Host::first_sibling(int core) const {
  const std::vector<int> siblings = parse_cores(read_word(
      root / fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", core)));
  return siblings.empty() ? core : siblings.front();
}

std::vector<std::vector<int>> Host::siblings_among(const std::vector<int>& cores) const {
  std::vector<std::vector<int>> groups;
  std::map<int, size_t> places;
  for (const int core : cores) {
    const auto [place, is_new] = places.try_emplace(first_sibling(core), groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(core);
  }
  return groups;
}

std::vector<int> Host::physical_cores() const {
  std::vector<int> cores;
  for (const std::vector<int>& threads : siblings_among(allowed_cores))
    cores.push_back(threads.front());
  return cores;
}

std::vector<int> Host::cores_near(const std::string& pci_address) const {
  const auto local =
      parse_cores(read_word(root / "sys/bus/pci/devices" / pci_address / "local_cpulist"));
  std::vector<int> near;
  std::ranges::set_intersection(allowed_cores, local, std::back_inserter(near));
  return near.empty() ? allowed_cores : near;
}

int64_t Host::available_memory() const {
  const std::optional<int64_t> kibibytes = read_entry(root / "proc/meminfo", "MemAvailable:");
  if (!kibibytes) throw internal_error("/proc/meminfo does not say how much memory is available");
  int64_t bytes = *kibibytes * 1024;
  for (const Path& folder : cgroup_folders(root, "memory")) {
    const bool is_version_2 = exists(folder / "memory.max");
    const auto limit =
        read_entry(folder / (is_version_2 ? "memory.max" : "memory.limit_in_bytes"), "");
    const auto used =
        read_entry(folder / (is_version_2 ? "memory.current" : "memory.usage_in_bytes"), "");
    if (!limit || !used) continue;
    // Cached files count as used, but the kernel drops them before it kills.
    int64_t cached = 0;
    for (const char* list : {"inactive_file ", "active_file "}) {
      cached +=
          read_entry(folder / "memory.stat", (is_version_2 ? "" : "total_") + std::string(list))
              .value_or(0);
    }
    bytes = std::min(bytes, std::max<int64_t>(0, *limit - std::max<int64_t>(0, *used - cached)));
  }
  return bytes;
}

// The nearest count, since the whole machine's has other people's processes in it.
int64_t Host::out_of_memory_kills() const {
  const std::vector<Path> folders = cgroup_folders(root, "memory");
  for (const Path& folder : std::vector(folders.rbegin(), folders.rend())) {
    for (const char* file : {"memory.events", "memory.oom_control"}) {
      if (const auto kills = read_entry(folder / file, "oom_kill ")) return *kills;
    }
  }
  return read_entry(root / "proc/vmstat", "oom_kill ").value_or(0);
}

bool Host::translates_for(const std::string& pci_address) const {
  const Path group = root / "sys/bus/pci/devices" / pci_address / "iommu_group";
  return read_word(group / "type").starts_with("DMA") && !is_virtual();
}

bool Host::is_virtual() const {
  return read_word(root / "proc/cpuinfo").find(" hypervisor") != std::string::npos;
}

bool Host::has_small_shared_memory() const {
  std::error_code unreadable;
  return space(root / "dev/shm", unreadable).capacity < uintmax_t{1} << 30;
}

std::string Host::boot_id() const {
  const std::string id = read_word(root / "proc/sys/kernel/random/boot_id");
  return id.empty() ? host_name() : id;
}

std::string Host::sandbox() const {
  std::string identity = std::to_string(geteuid());
  for (const char* kind : {"net", "pid"}) {
    std::error_code unreadable;
    identity += read_symlink(root / "proc/self/ns" / kind, unreadable);
  }
  return identity;
}

Host::GpuSign Host::gpu_sign() const {
  for (const Path& file : entries(root / "dev")) {
    const std::string name = file.filename();
    if (name.starts_with("nvidia") && parse_number<int>(name.substr(6))) return GpuSign::exposed;
  }
  // WSL has no PCI entry for the card, but brings the driver's library.
  if (exists(root / "usr/lib/wsl/lib/libcuda.so.1")) return GpuSign::exposed;
  return nvidia_cards().empty() ? GpuSign::none : GpuSign::on_bus;
}

std::vector<Path> Host::nvidia_cards() const {
  std::vector<Path> cards = entries(root / "sys/bus/pci/devices");
  std::erase_if(cards, [](const Path& card) {
    return read_word(card / "vendor") != "0x10de" || !read_word(card / "class").starts_with("0x03");
  });
  std::ranges::sort(cards);
  return cards;
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  check_system(gethostname(name.data(), HOST_NAME_MAX), "gethostname");
  return name.data();
}

}  // namespace abreast::engine
