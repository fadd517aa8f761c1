#include "core/hardware/transport.h"

#include <algorithm>

#include "base/error.h"

namespace abreast::engine {
namespace {

constexpr const char* kIommuFix =
    "boot with iommu=pt or with the IOMMU off, and turn ACS off on the PCIe bridges";

RouteList nccl_routes(const RouteRequest& request) {
  const auto is_set = [&](std::string_view prefix) {
    return std::ranges::any_of(request.settings,
                               [&](const std::string& s) { return s.starts_with(prefix); });
  };
  RouteList fallbacks;
  Route route{.transport = Transport::nccl, .name = "NCCL", .fix = kIommuFix};
  fallbacks.routes.push_back(route);
  if (request.shares_hosts && !is_set("NCCL_P2P_DISABLE=") && !is_set("NCCL_P2P_LEVEL=")) {
    // An IOMMU and ACS break only what goes over PCIe, so NVLink is worth keeping.
    route.name = "NCCL without peer-to-peer over PCIe";
    route.environment = {"NCCL_P2P_LEVEL=NVL"};
    route.cost = "transfers between GPUs that have no NVLink pass through their host's memory";
    route.fix = "check the links with `nvidia-smi nvlink --status`";
    fallbacks.routes.push_back(route);
    if (request.has_translating_iommu) {
      fallbacks.routes.erase(fallbacks.routes.begin());
      fallbacks.override = "set NCCL_P2P_DISABLE=0, at the risk of a reboot";
      fallbacks.warning = fmt::format(
          "an IOMMU translates the GPUs' addresses, which is known to hang peer-to-peer transfers "
          "over PCIe, so they are not tried and {}; for a lasting fix, {}; to try them anyway, {}",
          route.cost, kIommuFix, fallbacks.override);
    }
    route.name = "NCCL without peer-to-peer";
    route.environment = {"NCCL_P2P_DISABLE=1"};
    route.cost = "transfers between the GPUs of a host pass through its memory";
    fallbacks.routes.push_back(route);
  }
  if (request.shares_hosts && !is_set("NCCL_SHM_DISABLE=")) {
    if (!route.environment.empty()) {
      fallbacks.routes.back().fix =
          "give /dev/shm 1 GiB or more, with --shm-size or an emptyDir of medium Memory";
    }
    route.name = "NCCL without shared memory";
    route.environment.emplace_back("NCCL_SHM_DISABLE=1");
    route.cost = "transfers between the GPUs of a host pass through sockets";
    fallbacks.routes.push_back(route);
  }
  fallbacks.routes.back().fix =
      "run with NCCL_DEBUG=INFO to see NCCL's reason, and check NCCL_SOCKET_IFNAME and `ulimit -l`";
  return fallbacks;
}

}  // namespace

std::string_view transport_name(Transport transport) {
  if (transport == Transport::shared_memory) return "shm";
  return transport == Transport::gloo ? "gloo" : "nccl";
}

bool is_route_setting(std::string_view setting) {
  return setting == "NCCL_P2P_LEVEL=NVL" || setting == "NCCL_P2P_DISABLE=1" ||
         setting == "NCCL_SHM_DISABLE=1";
}

RouteList choose_routes(const RouteRequest& request) {
  Transport fastest = Transport::gloo;
  if (request.distinct_gpus == 0) fastest = Transport::shared_memory;
  if (request.distinct_gpus == request.workers) fastest = Transport::nccl;
  const Transport first = request.wanted.value_or(fastest);
  if (first != fastest && first != Transport::gloo) {
    throw bad_input(
        "--transport {} needs {}", transport_name(first),
        first == Transport::nccl ? "a GPU of its own for every worker" : "every device to be a CPU")
        .with_hint("leave --transport out, or use gloo, which joins any devices");
  }

  RouteList fallbacks;
  if (first == Transport::nccl && (request.wanted || request.gpu_without_nccl.empty())) {
    fallbacks = nccl_routes(request);
  } else if (first == Transport::nccl) {
    fallbacks.override = "build NCCL for that card, and give --transport nccl";
    fallbacks.warning = fmt::format(
        "NVIDIA's builds of NCCL have no code for {}, whose compute capability is below 6.0, so "
        "every transfer goes by Gloo through the host's memory; to use NCCL, {}",
        request.gpu_without_nccl, fallbacks.override);
  }
  if (first == Transport::shared_memory && (request.shares_hosts || request.wanted)) {
    fallbacks.routes.push_back(
        {.transport = first,
         .name = "shared memory",
         .fix = "let the workers open each other's files under /proc, and test the machine's RAM"});
  }
  if (first == Transport::gloo || !request.wanted) {
    fallbacks.routes.push_back(
        {.transport = Transport::gloo,
         .name = "Gloo",
         .cost = request.distinct_gpus > 0
                     ? "every transfer is copied to the host's memory, and passes through sockets"
                     : "every transfer passes through sockets, which small batches will feel most",
         .fix = "let the hosts reach each other on any TCP port, or name the interface that can in "
                "GLOO_SOCKET_IFNAME"});
  }
  return fallbacks;
}

}  // namespace abreast::engine
