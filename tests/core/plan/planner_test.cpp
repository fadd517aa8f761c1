#include "core/plan/planner.h"

#include "core/plan/balancer.h"
#include "core/plan/explanation.h"
#include "core/plan/placement.h"
#include "support/errors.h"
#include "support/made_up_hardware.h"
#include "support/random_plans.h"

namespace abreast::engine::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Tries every cut, every set of devices for each stage, every share and every switch. It shares
// only predict() with the planner.
class Exhaustive {
 public:
  explicit Exhaustive(const CostModel& model) : model_(model) {
    const int64_t batch = model.request().batch_size;
    for (const int64_t count : geometric_sizes(batch)) {
      plan_ = {batch, divide_up(batch, count)};
      add_stage(0, (1U << model.profile().devices.size()) - 1);
    }
  }

  std::pair<bool, double> best{true, INFINITY};

 private:
  void add_stage(int64_t begin, unsigned unused) {
    if (begin == model_.node_count()) judge();
    for (int64_t end = begin + 1; end <= model_.node_count(); ++end) {
      for (const bool recompute : {false, true}) {
        if (recompute && end == model_.node_count()) continue;
        plan_.stages.push_back({{begin, end}, {}, recompute});
        add_replica(0, plan_.micro_batch_size, unused);
        plan_.stages.pop_back();
      }
    }
  }

  void add_replica(int first, int64_t left, unsigned unused) {
    if (left == 0) add_stage(plan_.stages.back().nodes.end, unused);
    for (int device = first; unused >> device != 0; ++device) {
      for (int64_t share = 1; (unused >> device & 1U) != 0 && share <= left; ++share) {
        plan_.stages.back().replicas.push_back({device, share});
        add_replica(device + 1, left - share, unused & ~(1U << device));
        plan_.stages.back().replicas.pop_back();
      }
    }
  }

  void judge() {
    for (const int switches : {0, 1, 2, 3}) {
      plan_.eager = switches % 2 == 1;
      plan_.shard_optimizer = switches / 2 == 1;
      const Prediction prediction = predict(model_, plan_);
      if (prediction.fits())
        best =
            std::min(best, {model_.is_layerwise(plan_.micro_batch_size), prediction.step_seconds});
    }
  }

  const CostModel& model_;
  Plan plan_;
};

TEST(Planner, ComesWithinTwoPercentOfExhaustiveSearch) {
  std::set<Family> winners;
  const auto property = [&] {
    const Graph graph = random_graph(pick(2, 5));
    const Profile profile = random_profile(graph, static_cast<int>(pick(2, 4)));
    const PlanRequest request{.batch_size = pick(2, 8), .optimizer_slots = 2};
    const CostModel model(graph, profile, request);
    const auto [splits, seconds] = Exhaustive(model).best;
    if (std::isinf(seconds)) return;
    const Search search = find_plan(model);
    RC_ASSERT(search.chosen.has_value());
    winners.insert(*search.chosen);
    const Candidate& chosen = search.best.at(*search.chosen);
    RC_ASSERT(std::pair(model.is_layerwise(chosen.plan.micro_batch_size),
                        chosen.prediction.step_seconds) <= std::pair(splits, 1.02 * seconds));
  };
  EXPECT_TRUE(always(property, 600));
  EXPECT_GE(winners.size(), 5);
}

Explanation plan_for(const MadeUpModel& model, const Profile& profile, int64_t batch_size) {
  const PlanRequest request{.batch_size = batch_size, .optimizer_slots = 2, .overlap = true};
  const CostModel costs(model.graph, profile, request);
  return explain(costs, find_plan(costs));
}

TEST(HandWrittenProfile, ThreeGtxCardsAndACpuOnlyChief) {
  MadeUpModel rice(14);
  rice.add(3'360, 14 * 32, 9e4);
  rice.add(18'816, 14 * 64, 5.2e5);
  rice.add(74'496, 128, 2.1e6);
  rice.add(256, 128, 1e3, /*normalises=*/true);
  rice.add(129, 1, 256);
  const Profile profile{
      .kinds = {rice.on("CPU", 5e9), rice.on("GTX 1060", 1.5e12), rice.on("GTX 1070", 2.2e12)},
      .devices = {{"cpu:0", "chief", 0, 1, 8 * kGibibyte},
                  {"gpu:0", "a", 1, 1, 6 * kGibibyte},
                  {"gpu:0", "b", 1, 1, 6 * kGibibyte},
                  {"gpu:0", "c", 2, 1, 8 * kGibibyte}},
      .within_host = {1e-5, 1e10},
      .between_hosts = kGigabitEthernet};
  const Explanation large = plan_for(rice, profile, 30'000);
  ASSERT_EQ(large.chosen.plan.stages.size(), 1);
  const std::vector<Replica>& replicas = large.chosen.plan.stages[0].replicas;
  ASSERT_THAT(large.chosen.plan.devices(), ElementsAre(1, 2, 3));
  EXPECT_NEAR(replicas[2].share, replicas[0].share * 2.2 / 1.5, 100);
  EXPECT_GT(large.speed_up, 1.9);
  EXPECT_THAT(large.idle.at(0).reason, HasSubstr("times slower"));

  const Explanation small = plan_for(rice, profile, 256);
  EXPECT_THAT(small.chosen.plan.devices(), ElementsAre(3));
  EXPECT_GT(small.idle.at(1).paying_batch_size, 256);
}

TEST(HandWrittenProfile, FourT4sWithPeerLinksInPairs) {
  // As large as YOLOv3 at 416 by 416: 75 convolutions, 62 million weights, 66 GFLOP an image.
  MadeUpModel yolo(3 * 416 * 416);
  for (int i = 0; i < 75; ++i)
    yolo.add(int64_t{133'000} << (i / 15), 1'400'000 >> (i / 15), 8.8e8, /*normalises=*/true);
  Profile profile{.kinds = {yolo.on("T4", 3e12)}, .within_host = {2e-5, 3e9}};
  for (int id = 0; id < 4; ++id)
    profile.devices.push_back({fmt::format("gpu:{}", id), "", 0, 1, 15 * kGibibyte});
  profile.pairs[{0, 1}] = profile.pairs[{2, 3}] = {5e-6, 1e10};

  const Explanation result = plan_for(yolo, profile, 16);
  EXPECT_THAT(result.chosen.plan.devices(), ElementsAre(0, 1, 2, 3));
  EXPECT_EQ(result.chosen.plan.micro_batches(), 1);
  EXPECT_GT(result.speed_up, 2.5);

  // Over a far worse link, the gradients stay inside a pair, and it says what would use the rest.
  profile.within_host = kGigabitEthernet;
  const Explanation worse = plan_for(yolo, profile, 16);
  EXPECT_THAT(worse.chosen.plan.devices(), ElementsAre(0, 1));
  EXPECT_GT(worse.idle.at(0).paying_batch_size, 16);
  EXPECT_THAT(worse.advice, ::testing::Contains(HasSubstr("--batch-norm local")));
}

TEST(HandWrittenProfile, AModelFourTimesOneCardOn256) {
  const MadeUpModel model = made_up_large_model();
  const Explanation result = plan_for(model, made_up_cluster(model, 256), 8192);
  EXPECT_EQ(result.chosen.plan.devices().size(), 256);
  EXPECT_EQ(result.family, "a pipeline with replicas");
  const double operations = 3 * 8192 * std::accumulate(model.work.begin(), model.work.end(), 0.0);
  EXPECT_GT(operations / (256 * 1.2e13) / result.chosen.prediction.step_seconds, 0.6);
}

TEST(Planner, RecomputesRatherThanSplitBatchStatistics) {
  for (const bool normalises : {true, false}) {
    MadeUpModel model(1 << 18);
    for (int i = 0; i < 64; ++i) model.add(1000, 1 << 18, 1e9, normalises);
    const Profile profile{.kinds = {model.on("card", 1e12)},
                          .devices = {{"gpu:0", "", 0, 1, 8 * kGibibyte}}};
    EXPECT_EQ(plan_for(model, profile, 64).family,
              normalises ? "recomputation" : "gradient accumulation");
  }
}

TEST(Placement, TakesNamesRangesAndGlobsAndTheLastWord) {
  const auto resolve = [](const std::vector<PlaceRule>& rules) {
    return resolve_placement(rules, {"d0", "d1", "d2", "head"}, {"gpu:0", "gpu:1"});
  };
  EXPECT_EQ(resolve({{"d*", "gpu:0"}, {"d1..d2, head", "/device:GPU:1"}}),
            (std::map<std::string, int>{{"d0", 0}, {"d1", 1}, {"d2", 1}, {"head", 1}}));
  EXPECT_THAT([&] { resolve({{"d2..d0", "gpu:0"}}); }, refuses("comes before"));
  EXPECT_THAT([&] { resolve({{"head", "gpu:1"}, {"*", "gpu:0"}}); }, refuses("has no effect"));
}

TEST(Placement, RepeatsOnFurtherDevicesAndOtherHosts) {
  MadeUpModel model(1);
  for (int i = 0; i < 3; ++i) model.add(1, 1, 1);
  const auto layouts = placed_layouts(model.graph, {{"layer_0", 1}, {"layer_1", 0}, {"layer_2", 1}},
                                      {"a", "a", "a", "a", "a", "b", "b"}, false);
  EXPECT_THAT(layouts.at(0).groups, ElementsAre(Group{1, 3, 6}, Group{0, 2, 5}, Group{1, 3, 6}));
}

TEST(Planner, LetsRowsChangeHandsOnlyBeforeStatisticsAndWhereThatIsCheap) {
  const auto stealing = [](int normalised_layer, int64_t batch) {
    MadeUpModel model(64);
    for (int i = 0; i < 4; ++i) model.add(1000, 64, 1e7, i == normalised_layer);
    const Profile profile{
        .kinds = {model.on("core", 1e11)},
        .devices = {{"cpu:0", "", 0, 1, kGibibyte}, {"cpu:1", "", 0, 1, kGibibyte}}};
    Plan plan{batch, batch, {{{0, 4}, {{0, batch / 2}, {1, batch / 2}}}}};
    const PlanRequest request{.batch_size = batch, .can_steal = true};
    allow_rebalancing(CostModel(model.graph, profile, request), plan);
    return plan.stealing;
  };
  EXPECT_EQ(stealing(3, 4096), (Stealing{.rows = 64, .nodes = 3}));
  EXPECT_EQ(stealing(-1, 1024), (Stealing{.rows = 32, .nodes = 4}));
  EXPECT_EQ(stealing(1, 4096), Stealing());
  EXPECT_EQ(stealing(3, 256), Stealing());
}

TEST(Balancer, FollowsALastingChangeOnlyAndOnlyAsFarAsMemoryAllows) {
  Plan plan{300, 300, {{{0, 1}, {{0, 150, 300}, {1, 150, 220}}}}};
  Balancer balancer;
  const auto share_after = [&](double slowness) {
    const std::vector<Replica>& now = plan.stages[0].replicas;
    balancer.observe(std::vector{slowness * static_cast<double>(now[0].share),
                                 static_cast<double>(now[1].share)},
                     plan);
    return plan.stages[0].replicas[0].share;
  };
  for (const double noise : {1.05, 1.05, 0.95, 2.0, 1.0, 2.0, 0.5, 1.0})
    EXPECT_EQ(share_after(noise), 150) << noise;
  EXPECT_EQ(share_after(2), 150);
  EXPECT_EQ(share_after(2), 100);
  share_after(10);
  EXPECT_EQ(share_after(10), 80);
  share_after(1);
  EXPECT_EQ(share_after(1), 150);
  for (int i = 0; i < 5; ++i) EXPECT_EQ(share_after(1.14), 150);
  EXPECT_EQ(share_after(1.14), 140);
}

}  // namespace
}  // namespace abreast::engine::testing
