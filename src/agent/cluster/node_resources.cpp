#include "agent/cluster/node_resources.h"

#include <algorithm>
#include <set>

#include "base/digest.h"
#include "base/error.h"

namespace abreast::engine {
namespace {

// A device, and the tasks that could take it.
struct Claim {
  std::vector<std::pair<int, const AvailableDevice*>> claimants;
  int repeat = 0;  // of a device that one list names several times
  std::optional<size_t> winner;
};

bool offers_gpus(const NodeResources& resources) {
  return std::ranges::any_of(resources.devices, [](const auto& d) { return d.device.is_gpu(); });
}

std::vector<Claim> collect_claims(const std::map<int, NodeResources>& nodes,
                                  bool tasks_share_hosts) {
  const bool has_gpus =
      std::ranges::any_of(nodes, [](const auto& entry) { return offers_gpus(entry.second); });
  std::vector<Claim> claims;
  std::map<std::pair<std::string, int>, size_t> index;
  for (const auto& [task, resources] : nodes) {
    if (has_gpus && !offers_gpus(resources) && !resources.is_named) continue;
    // If a task names cores that no other task names, it gets them.
    const std::string owner =
        resources.is_named && !tasks_share_hosts ? std::to_string(task) : resources.kernel;
    std::map<std::string, int> repeats;
    for (const AvailableDevice& offered : resources.devices) {
      const Device& device = offered.device;
      const Device whole =
          offered.physical_core ? Device{.cores = {*offered.physical_core}} : device;
      const std::string what =
          device.is_gpu() ? resources.kernel + offered.uuid : owner + whole.name();
      const int repeat = repeats[what]++;
      const auto [entry, is_new] = index.try_emplace({what, repeat}, claims.size());
      if (is_new) claims.push_back({.repeat = repeat});
      claims[entry->second].claimants.emplace_back(task, &offered);
    }
  }
  return claims;
}

// The devices that the fewest tasks can take are assigned first, each to the task that has the
// fewest so far.
void settle(std::vector<Claim>& claims, const std::map<int, NodeResources>& nodes) {
  std::vector<Claim*> order(claims.size());
  std::ranges::transform(claims, order.begin(), [](Claim& claim) { return &claim; });
  std::ranges::stable_sort(order, {}, [](const Claim* claim) { return claim->claimants.size(); });
  std::map<int, size_t> taken;
  for (Claim* claim : order) {
    const auto load = [&](const auto& claimant) {
      const size_t count = taken[claimant.first];
      return count < nodes.at(claimant.first).most ? count : SIZE_MAX;
    };
    const auto least = std::ranges::min_element(claim->claimants, {}, load);
    if (load(*least) == SIZE_MAX) continue;
    claim->winner = least - claim->claimants.begin();
    ++taken[least->first];
  }
}

// Returns the index of each task's host.
std::map<int, int> find_hosts(const std::map<int, NodeResources>& nodes,
                              std::vector<HostAddress>& hosts) {
  std::map<int, int> host_of;
  std::map<std::string, int> known;
  for (const auto& [task, resources] : nodes) {
    const auto [entry, is_new] =
        known.try_emplace(resources.kernel + resources.sandbox + resources.host_name, hosts.size());
    host_of[task] = entry->second;
    if (!is_new) continue;
    const bool is_taken = std::ranges::count(hosts, resources.host_name, &HostAddress::name) > 0;
    hosts.push_back(
        {is_taken ? fmt::format("{}#{}", resources.host_name, task) : resources.host_name,
         resources.address});
  }
  return host_of;
}

const AvailableDevice& offered_for(const RankInfo& info,
                                   const std::map<int, NodeResources>& nodes) {
  return *std::ranges::find(nodes.at(info.task).devices, info.device, &AvailableDevice::device);
}

void explain_the_unused(Topology& topology, const std::map<int, NodeResources>& nodes,
                        const std::map<int, int>& host_of) {
  std::set<std::string> accounted_for;
  for (const RankInfo& info : topology.ranks) accounted_for.insert(offered_for(info, nodes).uuid);
  for (const auto& [task, resources] : nodes) {
    const std::string& host = topology.hosts[host_of.at(task)].name;
    for (const AvailableDevice& gpu : resources.shown_gpus) {
      if (!accounted_for.insert(gpu.uuid).second) continue;
      topology.events.push_back({"idle", host + "/" + gpu.device.name(), 0,
                                 resources.is_named
                                     ? "the host shows this GPU, but --devices leaves it out"
                                     : "the host shows this GPU, but PET_NPROC_PER_NODE "
                                       "leaves no worker for it"});
    }
    if (std::ranges::count(topology.ranks, task, &RankInfo::task) > 0) continue;
    const bool lacks_gpu = !offers_gpus(resources) && topology.ranks.front().device.is_gpu();
    topology.events.push_back(
        {"idle", "", 0,
         fmt::format("task {} on {} {}, so it {}", task, host,
                     lacks_gpu ? "has no GPU, and would slow down those that have"
                               : "has no device that another task has not taken",
                     task == nodes.begin()->first ? "only coordinates" : "stands by")});
  }
}

}  // namespace

Topology make_topology(const std::map<int, NodeResources>& nodes, bool tasks_share_hosts) {
  Topology topology;
  const std::map<int, int> host_of = find_hosts(nodes, topology.hosts);
  std::vector<Claim> claims = collect_claims(nodes, tasks_share_hosts);
  settle(claims, nodes);
  for (const Claim& claim : claims) {
    if (!claim.winner) continue;
    const auto& [task, offered] = claim.claimants[*claim.winner];
    topology.ranks.push_back({task, host_of.at(task), offered->device, offered->memory_limit,
                              fmt::format("{}/{}/{}", task, offered->device.name(), claim.repeat)});
  }
  std::ranges::stable_sort(topology.ranks, {}, &RankInfo::host);

  for (const auto& [task, resources] : nodes) {
    const std::string where = nodes.size() > 1 ? topology.hosts[host_of.at(task)].name : "";
    if (!resources.warning.empty())
      topology.events.push_back({"warning", where, 0, resources.warning});
  }
  if (nodes.size() > 1) explain_the_unused(topology, nodes, host_of);
  return topology;
}

RouteRequest route_request(const Topology& topology, const std::map<int, NodeResources>& nodes,
                           std::optional<Transport> wanted) {
  RouteRequest request{.workers = topology.ranks.size(), .wanted = wanted};
  std::set<std::string> gpus;
  std::map<int, int> workers_on;
  for (const RankInfo& info : topology.ranks) {
    const NodeResources& resources = nodes.at(info.task);
    const AvailableDevice& offered = offered_for(info, nodes);
    if (info.device.is_gpu()) gpus.insert(resources.kernel + offered.uuid);
    if (!offered.has_nccl) request.gpu_without_nccl = info.device.name();
    if (++workers_on[info.host] > 1)
      request.has_translating_iommu |= resources.has_translating_iommu;
    request.settings.insert(request.settings.end(), resources.nccl_settings.begin(),
                            resources.nccl_settings.end());
  }
  request.distinct_gpus = gpus.size();
  request.shares_hosts = workers_on.size() < topology.ranks.size() || topology.ranks.size() == 1;
  return request;
}

// A container's host name changes from run to run, so GPUs are known by their own numbers.
std::string hardware_key(const Topology& topology, const std::map<int, NodeResources>& nodes) {
  std::set<std::string> parts;
  for (const RankInfo& info : topology.ranks) {
    const NodeResources& resources = nodes.at(info.task);
    if (!info.device.is_gpu()) {
      parts.insert(resources.host_name);
      continue;
    }
    for (const AvailableDevice& gpu : resources.shown_gpus) parts.insert(gpu.uuid);
    parts.insert(resources.nccl_settings.begin(), resources.nccl_settings.end());
    if (resources.has_small_shared_memory) parts.insert("small /dev/shm");
  }
  return digest(fmt::format("{}", parts)).substr(0, 16);
}

}  // namespace abreast::engine
