#pragma once

// What this machine offers, read from /proc, /sys and /dev below `root`. Nothing here talks to a
// GPU's driver.

#include <cstdint>
#include <string>
#include <vector>

#include "base/file.h"

namespace abreast::engine {

struct Host {
  enum class GpuSign {
    none,
    on_bus,   // an NVIDIA card shows on the PCI bus, as it also does in a container without it
    exposed,  // the driver's device files are there
  };

  Path root = "/";
  std::vector<int> allowed_cores;  // this process's affinity

  static Host current();
  // With every core that this process could ask for, whatever its affinity is now.
  static Host unbound();

  // Those of `cores` that are hardware threads of one physical core, for each such core.
  std::vector<std::vector<int>> siblings_among(const std::vector<int>& cores) const;
  // The lowest hardware thread of that one's physical core, whether it is allowed or not.
  int first_sibling(int core) const;
  // One hardware thread of each physical core.
  std::vector<int> physical_cores() const;
  // As many of those as the cgroup's quota can keep busy.
  std::vector<int> worker_cores() const;
  // The allowed cores that are nearest to a PCI device; all of them if that is unknown.
  std::vector<int> cores_near(const std::string& pci_address) const;
  GpuSign gpu_sign() const;
  // Their folders under /sys.
  std::vector<Path> nvidia_cards() const;
  bool is_virtual() const;
  // What could be taken now without swapping, and without passing a cgroup's limit.
  int64_t available_memory() const;
  // How often the kernel has killed a process here for lack of memory.
  int64_t out_of_memory_kills() const;
  // Whether an IOMMU translates this PCI device's addresses on bare metal. In a virtual machine the
  // hypervisor decides, and the guest cannot tell.
  bool translates_for(const std::string& pci_address) const;
  bool has_small_shared_memory() const;
  std::string boot_id() const;
  // Equal for processes that see the same processes and the same network, as the same user.
  std::string sandbox() const;
};

std::string host_name();

// A small file under /sys or /proc, trimmed. It is empty if it cannot be read.
std::string read_word(const Path& path);

}  // namespace abreast::engine
