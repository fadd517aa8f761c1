#include "agent/run/replanning.h"

#include <gmock/gmock.h>

namespace abreast::engine {
namespace {

PlanReport one_of_two_devices(bool is_handicapped) {
  PlanReport planned{.has_handicapped_device = is_handicapped};
  planned.committed.stored.devices.resize(2);
  Plan& plan = planned.committed.stored.plan;
  plan.batch_size = 10;
  plan.stages.emplace_back().replicas.emplace_back();
  return planned;
}

TEST(Replanning, TriesASlowDeviceAgainAtIntervalsThatGrow) {
  Replanning replanning;
  replanning.adopt(one_of_two_devices(/*is_handicapped=*/true), Seconds(2), Seconds(0));
  EXPECT_FALSE(replanning.is_due(Seconds(99)));
  EXPECT_TRUE(replanning.is_due(Seconds(100)));
  replanning.note_try();
  replanning.adopt(one_of_two_devices(/*is_handicapped=*/true), Seconds(2), Seconds(100));
  EXPECT_FALSE(replanning.is_due(Seconds(299)));
  EXPECT_TRUE(replanning.is_due(Seconds(300)));
}

TEST(Replanning, TriesASoundDeviceOnlyOnceTrainingHasSlowedDown) {
  Replanning replanning;
  replanning.adopt(one_of_two_devices(/*is_handicapped=*/false), Seconds(0), Seconds(0));
  replanning.observe({.steps = 1, .samples_per_second = 100});
  replanning.observe({.steps = 100, .samples_per_second = 100});
  EXPECT_FALSE(replanning.is_due(Seconds(1000)));
  replanning.observe({.steps = 200, .samples_per_second = 50});
  EXPECT_TRUE(replanning.is_due(Seconds(1000)));
}

TEST(Replanning, LeavesAPinnedPlanAlone) {
  PlanReport planned = one_of_two_devices(/*is_handicapped=*/true);
  planned.layout.is_pinned = true;
  Replanning replanning;
  replanning.adopt(planned, Seconds(0), Seconds(0));
  EXPECT_FALSE(replanning.is_due(Seconds(1e6)));
}

}  // namespace
}  // namespace abreast::engine
