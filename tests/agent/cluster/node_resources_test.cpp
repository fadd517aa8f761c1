#include "agent/cluster/node_resources.h"

#include "support/errors.h"

namespace abreast::engine::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// `host` is its machine too, and GPUs are known by that and their index.
NodeResources resources(const std::string& host, const char* devices, bool is_named = false) {
  NodeResources made{.host_name = host, .kernel = host, .is_named = is_named};
  for (const Device& device : parse_devices(devices)) {
    made.devices.push_back({device, device.is_gpu() ? host + device.name() : ""});
    if (device.is_gpu()) made.shown_gpus.push_back(made.devices.back());
  }
  return made;
}

std::vector<std::string> ranks(const std::map<int, NodeResources>& nodes,
                               bool tasks_share_hosts = false) {
  const Topology topology = make_topology(nodes, tasks_share_hosts);
  std::vector<std::string> all = topology.names();
  for (size_t i = 0; i < all.size(); ++i) all[i] += fmt::format(" by {}", topology.ranks[i].task);
  return all;
}

TEST(Topology, GivesEachDeviceToOneTask) {
  const NodeResources a = resources("a", "gpu:0,gpu:1");
  EXPECT_THAT(ranks({{0, a}, {1, resources("b", "gpu:0")}, {2, a}}, true),
              ElementsAre("a/gpu:0 by 0", "a/gpu:1 by 2", "b/gpu:0 by 1"));
  EXPECT_THAT(make_topology({{0, a}, {1, a}, {2, a}}, true).events.at(0).message,
              HasSubstr("task 2 on a has no device that another task has not taken"));
}

TEST(Topology, KnowsAGpuByItsUuidAndNotItsIndex) {
  NodeResources first = resources("a", "gpu:0");
  NodeResources second = first;
  second.sandbox = second.host_name = "another pod";
  EXPECT_EQ(ranks({{0, first}, {1, second}}).size(), 1);
  second.devices[0].uuid = "another card";
  EXPECT_EQ(ranks({{0, first}, {1, second}}).size(), 2);
}

TEST(Topology, DividesNamedCoresOnlyAmongALaunchersTasks) {
  const NodeResources a = resources("a", "cpu:0,cpu:0", /*is_named=*/true);
  EXPECT_THAT(ranks({{0, a}, {1, a}}, true), ElementsAre("cpu:0 by 0", "cpu:0 by 1"));
  EXPECT_EQ(ranks({{0, a}, {1, a}}, false).size(), 4);
}

TEST(Topology, KeepsContainersWithQuotasOffEachOthersCores) {
  NodeResources a = resources("a", "cpu:0,cpu:1,cpu:2,cpu:3,cpu:4");
  a.most = 1;
  EXPECT_THAT(ranks({{0, a}, {1, a}}), ElementsAre("cpu:0 by 0", "cpu:1 by 1"));
}

TEST(Topology, LetsAChiefWithoutAGpuOnlyCoordinate) {
  std::map<int, NodeResources> nodes{{0, resources("chief", "cpu:0,cpu:1")},
                                     {1, resources("a", "gpu:0")},
                                     {2, resources("b", "gpu:0,gpu:1")}};
  nodes[2].most = 1;
  EXPECT_THAT(ranks(nodes), ElementsAre("a/gpu:0 by 1", "b/gpu:0 by 2"));
  const Topology topology = make_topology(nodes, false);
  EXPECT_THAT(topology.events.at(0).message,
              HasSubstr("has no GPU, and would slow down those that have, so it only coordinates"));
  EXPECT_EQ(topology.events.at(1).device, "b/gpu:1");
  EXPECT_EQ(choose_routes(route_request(topology, nodes, {})).routes[0].name, "NCCL");
}

TEST(Topology, TellsApartHostsOfOneName) {
  NodeResources other = resources("localhost", "cpu:0");
  other.kernel = "elsewhere";
  EXPECT_THAT(ranks({{0, resources("localhost", "cpu:0")}, {1, other}}),
              ElementsAre("localhost/cpu:0 by 0", "localhost#1/cpu:0 by 1"));
}

RouteList fallbacks(const NodeResources& one, std::optional<Transport> wanted = {}) {
  return choose_routes(route_request(make_topology({{0, one}}, false), {{0, one}}, wanted));
}

std::vector<std::string> routes(const NodeResources& one, std::optional<Transport> wanted = {}) {
  std::vector<std::string> all;
  for (const Route& route : fallbacks(one, wanted).routes) {
    all.push_back(
        fmt::format("{} {}", transport_name(route.transport), fmt::join(route.environment, " ")));
  }
  return all;
}

TEST(Routes, RunFromTheFastestThatJoinsTheDevices) {
  EXPECT_THAT(routes(resources("a", "cpu:0,cpu:0")), ElementsAre("shm ", "gloo "));
  EXPECT_THAT(routes(resources("a", "gpu:0,gpu:1")),
              ElementsAre("nccl ", "nccl NCCL_P2P_LEVEL=NVL", "nccl NCCL_P2P_DISABLE=1",
                          "nccl NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1", "gloo "));
  EXPECT_THAT(routes(resources("a", "gpu:0,gpu:0")), ElementsAre("gloo "));
  EXPECT_THAT(routes(resources("a", "gpu:0,cpu:0")), ElementsAre("gloo "));
  EXPECT_THAT([] { routes(resources("a", "cpu:0"), Transport::nccl); }, refuses("GPU"));
}

TEST(Routes, AvoidPeerToPeerBehindAnIommuUnlessTheUserHasSpoken) {
  NodeResources a = resources("a", "gpu:0,gpu:1");
  a.has_translating_iommu = true;
  EXPECT_EQ(routes(a).front(), "nccl NCCL_P2P_LEVEL=NVL");
  EXPECT_THAT(fallbacks(a).warning, HasSubstr("iommu=pt"));
  a.nccl_settings = {"NCCL_P2P_DISABLE=0"};
  EXPECT_THAT(routes(a, Transport::nccl), ElementsAre("nccl ", "nccl NCCL_SHM_DISABLE=1"));
}

TEST(HardwareKey, OutlastsAContainerAndARebootButNotNewSettings) {
  const auto key = [](const NodeResources& one) {
    return hardware_key(make_topology({{0, one}}, false), {{0, one}});
  };
  const NodeResources a = resources("a", "gpu:0,gpu:1");
  NodeResources later = a;
  later.host_name = later.kernel = "new";
  EXPECT_EQ(key(later), key(a));
  later.nccl_settings = {"NCCL_P2P_DISABLE=1"};
  EXPECT_NE(key(later), key(a));
  EXPECT_NE(key(resources("b", "gpu:0,gpu:1")), key(a));
}

}  // namespace
}  // namespace abreast::engine::testing
