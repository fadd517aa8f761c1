#include "agent/cluster/selection.h"

#include "support/errors.h"
#include "support/scratch_folder.h"

namespace abreast::engine::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(Device, HasTheNamesThatOtherToolsUse) {
  for (const char* name : {"gpu:1", "cuda:1", "GPU:1", "/device:GPU:1", "/gpu:1", " gpu:1 "}) {
    EXPECT_EQ(parse_device(name).name(), "gpu:1") << name;
  }
  EXPECT_THAT(parse_device("cpu:2-4").cores, ElementsAre(2, 3, 4));
  for (const char* name :
       {"", "cpu", "tpu:0", "gpu:0-1", "cpu:3-1", "cpu:-1", "cpu:0:1", "gpu:x"}) {
    EXPECT_THAT([&] { parse_device(name); }, refuses("is not a device")) << name;
  }
}

class MadeUpHost : public ::testing::Test {
 protected:
  DeviceSelection select(const DeviceRequest& request = {}) {
    return select_devices(request, host, [&] {
      ++surveys;
      return survey;
    });
  }

  ScratchFolder root;
  Host host{.root = root.path(), .allowed_cores = {0, 1, 2, 3, 4, 5, 6, 7}};
  GpuSurvey survey{.problem = "the driver is too old"};
  int surveys = 0;
};

TEST_F(MadeUpHost, HasOneWorkerForEachPhysicalCore) {
  for (int core = 0; core < 8; ++core) {
    root.write(fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", core),
               fmt::format("{},{}\n", core % 4, core % 4 + 4));
  }
  host.allowed_cores = {1, 2, 4, 5};
  EXPECT_EQ(select().devices, parse_devices("cpu:1,cpu:2,cpu:4"));
  EXPECT_EQ(surveys, 0);
}

TEST_F(MadeUpHost, ObeysTheTightestQuotaAboveIt) {
  root.write("proc/self/cgroup", "0::/pod/job\n");
  root.write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_THAT(host.worker_cores(), ElementsAre(0, 1, 2));
}

TEST_F(MadeUpHost, ObeysAVersionOneQuota) {
  root.write("proc/self/cgroup", "5:memory:/\n3:cpu,cpuacct:/docker/abc\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_THAT(host.worker_cores(), ElementsAre(0, 1));
}

TEST_F(MadeUpHost, HasTheMemoryThatItsCgroupLeaves) {
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n");
  EXPECT_EQ(host.available_memory(), 8000 * 1024);
  root.write("proc/self/cgroup", "0::/job\n");
  root.write("sys/fs/cgroup/job/memory.max", "5000\n");
  root.write("sys/fs/cgroup/job/memory.current", "4000\n");
  root.write("sys/fs/cgroup/job/memory.stat", "anon 1000\ninactive_file 2500\nactive_file 500\n");
  EXPECT_EQ(host.available_memory(), 4000);
}

TEST_F(MadeUpHost, UsesEveryGpuEachWithItsOwnNearbyCores) {
  root.write("dev/nvidia0", "");
  survey = {.gpus = {{"a"}, {"b"}, {"c"}}};
  root.write("sys/bus/pci/devices/a/local_cpulist", "0-3\n");
  root.write("sys/bus/pci/devices/b/local_cpulist", "4-7\n");
  root.write("sys/bus/pci/devices/c/local_cpulist", "0-3\n");
  EXPECT_THAT(select().devices,
              ElementsAre(Device{0, {0, 1}}, Device{1, {4, 5, 6, 7}}, Device{2, {2, 3}}));
}

TEST_F(MadeUpHost, KeepsTheThreadsOfACoreWithOneWorker) {
  for (int core = 0; core < 8; ++core) {
    root.write(fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", core),
               fmt::format("{},{}\n", core % 4, core % 4 + 4));
  }
  survey = {.gpus = {{"a"}, {"b"}}};
  EXPECT_THAT(select({.named = parse_devices("gpu:0,gpu:1")}).devices,
              ElementsAre(Device{0, {0, 1, 4, 5}}, Device{1, {2, 3, 6, 7}}));

  // A launcher has given each of three tasks a thread, and two of those are one core.
  std::map<int, NodeResources> nodes;
  for (const int thread : {0, 4, 1}) {
    host.allowed_cores = {thread};
    nodes.emplace(nodes.size(), node_resources({}, select(), host, {}, {}));
  }
  EXPECT_THAT(make_topology(nodes, true).names(), ElementsAre("cpu:0", "cpu:1"));
}

TEST_F(MadeUpHost, FindsNcclsSettingsWhereNcclDoes) {
  root.write("etc/nccl.conf",
             "# NCCL_ALGO=Tree\nNCCL_SOCKET_IFNAME==ib0\nNCCL_P2P_LEVEL=PIX\nNCCL_PROTO=LL\n");
  root.write("own.conf", "NCCL_P2P_LEVEL=NVL\nNCCL_PROTO=LL128");
  const Variables variables{{"NCCL_CONF_FILE", "/own.conf"}, {"NCCL_PROTO", "Simple"}, {"A", "b"}};
  EXPECT_THAT(node_resources({}, select(), host, {}, variables).nccl_settings,
              ElementsAre("NCCL_CONF_FILE=/own.conf", "NCCL_P2P_LEVEL=NVL", "NCCL_PROTO=Simple",
                          "NCCL_SOCKET_IFNAME==ib0"));
}

TEST_F(MadeUpHost, JoinsCardsThatNcclHasDroppedByGloo) {
  const auto fallbacks = [&](int capability, std::optional<Transport> wanted = {}) {
    survey = {.gpus = {{"a", "a", 61}, {"b", "b", capability}}};
    const DeviceRequest request{.named = parse_devices("gpu:0,gpu:1")};
    const std::map<int, NodeResources> nodes{
        {0, node_resources(request, select(request), host, {}, {})}};
    return choose_routes(route_request(make_topology(nodes, false), nodes, wanted));
  };
  EXPECT_EQ(fallbacks(60).routes.front().name, "NCCL");
  EXPECT_EQ(fallbacks(52).routes.front().name, "Gloo");
  EXPECT_THAT(fallbacks(52).warning, HasSubstr("no code for gpu:1"));
  EXPECT_EQ(fallbacks(52, Transport::nccl).routes.front().name, "NCCL");
}

TEST(VisibleGpus, HaveTheWorkersOwnFirst) {
  EXPECT_EQ(own_gpu_first(visible_gpus({}, 4), 2), "CUDA_VISIBLE_DEVICES=2,0,1,3");
  EXPECT_EQ(own_gpu_first(visible_gpus({{"CUDA_VISIBLE_DEVICES", "5, GPU-af,-1,0"}}, 2), 1),
            "CUDA_VISIBLE_DEVICES=GPU-af,5");
}

TEST_F(MadeUpHost, DoesNotFallBackToTheCpuBesideAnUnusableGpu) {
  root.write("dev/nvidia0", "");
  EXPECT_THAT([&] { select(); }, refuses("cannot be used: the driver is too old"));
  EXPECT_EQ(select({.gpus_hidden = true}).devices.size(), 8);
  EXPECT_EQ(select({.named = parse_devices("cpu:1")}).devices.size(), 1);
}

TEST_F(MadeUpHost, WarnsOfACardWithoutADriver) {
  root.write("sys/bus/pci/devices/a/vendor", "0x10de\n");
  root.write("sys/bus/pci/devices/a/class", "0x030200\n");
  EXPECT_THAT(select().warning, HasSubstr("no driver"));
}

TEST_F(MadeUpHost, KnowsTheSignsOfBrokenPeerToPeer) {
  root.write("sys/bus/pci/devices/a/iommu_group/type", "DMA-FQ\n");
  root.write("sys/bus/pci/devices/b/iommu_group/type", "identity\n");
  root.write("proc/cpuinfo", "flags : fpu sse2\n");
  survey = {.gpus = {{"a"}, {"b"}}};
  const auto translates = [&](const char* device) {
    const DeviceRequest request{.named = parse_devices(device)};
    return node_resources(request, select(request), host, {}, {}).has_translating_iommu;
  };
  EXPECT_TRUE(translates("gpu:0"));
  EXPECT_FALSE(translates("gpu:1"));
  root.write("proc/cpuinfo", "flags : fpu hypervisor sse2\n");
  EXPECT_FALSE(translates("gpu:0"));
}

TEST_F(MadeUpHost, CountsTheKillsInItsOwnCgroup) {
  root.write("proc/vmstat", "pgfault 9\noom_kill 7\n");
  EXPECT_EQ(host.out_of_memory_kills(), 7);
  root.write("proc/self/cgroup", "0::/job\n");
  root.write("sys/fs/cgroup/job/memory.events", "oom 3\noom_kill 2\noom_group_kill 0\n");
  EXPECT_EQ(host.out_of_memory_kills(), 2);
}

TEST_F(MadeUpHost, RefusesDevicesThatItLacks) {
  EXPECT_THAT([&] { select({.named = parse_devices("cpu:6-8")}); }, refuses("the cores 0-7"));
  survey = {.gpus = {{"a"}}};
  EXPECT_THAT([&] { select({.named = parse_devices("gpu:1")}); }, refuses("only 1 GPU"));
}

}  // namespace
}  // namespace abreast::engine::testing
