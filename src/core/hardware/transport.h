#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace abreast::engine {

// Shared memory reaches only within a host. Between hosts it hands over to Gloo.
enum class Transport { shared_memory, gloo, nccl };

// "shm", "gloo" or "nccl".
std::string_view transport_name(Transport transport);

// A transport, with the settings that keep it away from something that may be broken.
struct Route {
  Transport transport = Transport::shared_memory;
  std::string name;
  std::vector<std::string> environment;  // NAME=value
  std::string cost;                      // of coming down to this one
  std::string fix;                       // for when this one fails

  bool operator==(const Route&) const = default;
};

// Whether this NAME=value is one that some route has.
bool is_route_setting(std::string_view setting);

struct RouteRequest {
  size_t workers = 0;
  size_t distinct_gpus = 0;
  bool shares_hosts = true;           // whether any two workers are on one host
  std::optional<Transport> wanted;    // --transport
  std::vector<std::string> settings;  // the user's and the site's for NCCL, as NAME=value
  bool has_translating_iommu = false;
  std::string gpu_without_nccl;  // one that is too old, if there is any
};

struct RouteList {
  std::vector<Route> routes;  // to try in turn; there is at least one
  std::string warning;        // if the best was left out
  std::string override;       // how to have it tried after all
};

// The routes that could join the workers, fastest first. None overrides what the user has set.
RouteList choose_routes(const RouteRequest& request);

}  // namespace abreast::engine
