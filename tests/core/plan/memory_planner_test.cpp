#include "core/plan/memory_planner.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace abreast::engine::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr int64_t kMebibyte = 1 << 20;

// Each weight takes 1 MiB, and 4 with its gradient and Adam's state.
Graph model(int trainable, int frozen = 0) {
  Graph graph;
  for (int i = 0; i < frozen + trainable; ++i) {
    graph.add_parameter({"weight_" + std::to_string(i),
                         {512, 512},
                         i < frozen ? Parameter::Role::frozen : Parameter::Role::trainable});
  }
  return graph;
}

MemoryRequest adam_on(const std::vector<int64_t>& mebibytes) {
  MemoryRequest request{.state_copies = 2, .scratch_copies = 2};
  for (const int64_t size : mebibytes) request.devices.emplace_back("host", size * kMebibyte);
  return request;
}

MemoryPlan plan_of(const Graph& graph, const MemoryRequest& request) {
  const std::optional<MemoryPlan> plan = plan_memory(graph, request);
  if (!plan) throw memory_shortfall(graph, request);
  for (size_t id = 0; id < request.devices.size(); ++id)
    EXPECT_LE(plan->peak_bytes[id], request.devices[id].bytes);
  return *plan;
}

int64_t count(const MemoryPlan& plan, Residence residence) {
  return std::ranges::count(plan.pooling.residences, residence);
}

TEST(MemoryPlanner, ShardsMoreAsMemoryShrinks) {
  EXPECT_EQ(plan_of(model(100), adam_on({410, 410})).pooling, Pooling());
  int64_t before = 0;
  for (const int64_t size : {390, 340, 290, 240}) {
    const int64_t sharded = count(plan_of(model(100), adam_on({size, size})), Residence::sharded);
    EXPECT_GT(sharded, before);
    EXPECT_LT(sharded, 100);
    before = sharded;
  }
}

TEST(MemoryPlanner, GivesEachDeviceShardsForItsRoom) {
  MemoryRequest request = adam_on({150, 450});
  request.shards_all = true;
  EXPECT_THAT(plan_of(model(100), request).pooling.fractions,
              ElementsAre(DoubleNear(0.25, 0.01), DoubleNear(0.75, 0.01)));
}

TEST(MemoryPlanner, ShardsFrozenWeightsLast) {
  const MemoryPlan plan = plan_of(model(50, 100), adam_on({280, 280}));
  ASSERT_GT(count(plan, Residence::sharded), 0);
  EXPECT_THAT(std::vector(plan.pooling.residences.begin(), plan.pooling.residences.begin() + 100),
              Each(Residence::whole));
}

TEST(MemoryPlanner, RecomputesOnlyWhenShardingIsNotEnough) {
  const auto recomputed = [](int64_t size) {
    MemoryRequest request = adam_on({size, size});
    for (MemoryRequest::Device& device : request.devices)
      device.activations = {0, {0, 50 * kMebibyte, 50 * kMebibyte, 50 * kMebibyte}};
    return plan_of(model(100), request).pooling.recomputed_blocks;
  };
  EXPECT_THAT(recomputed(420), IsEmpty());
  EXPECT_THAT(recomputed(300), ElementsAre(1, 2));
}

TEST(MemoryPlanner, KeepsStateOnTheHostBeforeParameters) {
  const auto plan_for = [](int64_t size) {
    MemoryRequest request = adam_on({size});
    request.devices[0].host_bytes = 1000 * kMebibyte;
    return plan_of(model(100), request);
  };
  const MemoryPlan roomy = plan_for(300);
  const MemoryPlan tight = plan_for(100);
  EXPECT_GT(count(roomy, Residence::state_on_host), 0);
  EXPECT_EQ(count(roomy, Residence::on_host), 0);
  EXPECT_GT(count(tight, Residence::on_host), 0);
  EXPECT_GT(tight.host_traffic_bytes, roomy.host_traffic_bytes);
}

TEST(MemoryPlanner, ReplicatesAcrossHostsThatEachHaveTheRoom) {
  const auto groups = [](int64_t size) {
    MemoryRequest request = adam_on({size, size, size, size});
    request.devices[2].host = request.devices[3].host = "other";
    return plan_of(model(100), request).pooling.groups;
  };
  EXPECT_THAT(groups(250), ElementsAre(Group{0, 1}, Group{2, 3}));
  EXPECT_THAT(groups(150), ElementsAre(Group{0, 1, 2, 3}));
}

TEST(MemoryPlanner, GivesTheSumsWhenNothingFits) {
  const MemoryRequest request = adam_on({150, 150});
  EXPECT_FALSE(plan_memory(model(100, 20), request));
  EXPECT_THAT(memory_shortfall(model(100, 20), request).what(),
              HasSubstr("needs 420 MiB to train, and the 2 devices together have room for 300 MiB\n"
                        "  parameters 120 MiB, gradients 100 MiB, optimizer state 200 MiB"));
}

}  // namespace
}  // namespace abreast::engine::testing
