#pragma once

// Which task runs a worker on which device. A task is one `abreast` command; a host may have
// several.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/hardware/device.h"
#include "core/hardware/transport.h"
#include "core/job/topology.h"

namespace abreast::engine {

struct AvailableDevice {
  Device device;
  std::string uuid;          // of a GPU
  int64_t memory_limit = 0;  // 0 for what is free
  bool has_nccl = true;
  // It is set for a core that the user did not name. A launcher may have given that core's other
  // thread to another task.
  std::optional<int> physical_core;
};

// What one task brings to a job.
struct NodeResources {
  std::string host_name;
  std::string kernel;   // equal for tasks on one machine, until it reboots
  std::string sandbox;  // equal if they also see the same processes and network
  std::string address;  // at which the other hosts reach it
  std::vector<AvailableDevice> devices;
  size_t most = SIZE_MAX;  // that it may take
  bool is_named = false;   // by --devices
  std::vector<AvailableDevice> shown_gpus;
  std::vector<std::string> nccl_settings;
  bool has_translating_iommu = false;
  bool has_small_shared_memory = false;
  std::string warning;
};

// Gives each device to one task. `nodes` are by rank. `tasks_share_hosts` says that the launcher
// starts several tasks on a host, so that a list of cores that they all name is theirs to divide.
Topology make_topology(const std::map<int, NodeResources>& nodes, bool tasks_share_hosts);

RouteRequest route_request(const Topology& topology, const std::map<int, NodeResources>& nodes,
                           std::optional<Transport> wanted);

// The key is equal for the same hardware under the same settings, across runs and reboots.
std::string hardware_key(const Topology& topology, const std::map<int, NodeResources>& nodes);

}  // namespace abreast::engine
