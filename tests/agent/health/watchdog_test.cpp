#include "agent/health/watchdog.h"

#include <gmock/gmock.h>

#include <thread>

#include "core/job/heartbeat.h"

namespace abreast::engine::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Kind = CommCall::Kind;

CommCall sum(int64_t number, uint64_t group = 1, int64_t bytes = 64) {
  return {.kind = Kind::all_reduce, .group = group, .number = number, .bytes = bytes};
}

// Three workers, who have begun nine collectives, and wait in the last until a test says otherwise.
class WatchdogTest : public ::testing::Test {
 protected:
  WatchdogTest() {
    for (int id = 0; id < 3; ++id) {
      workers.push_back({.process = 100 + id, .step_seconds = 0.1});
      waits_in(id, sum(9));
    }
  }

  void waits_in(int id, const CommCall& call) {
    workers[id].phase_info = {.phase = Phase::communication, .call = call};
    if (call.is_collective()) workers[id].collectives = {sum(8), call};
  }

  // The first alarm, and when it comes.
  std::optional<Alarm> watch(double seconds, const std::function<void()>& between = [] {}) {
    Watchdog watchdog({"a", "b", "c"}, deadlines, Seconds(0));
    if (finished) watchdog.retire(*finished, true);
    for (int tick = 0; tick <= seconds * 5; ++tick) {
      time = tick / 5.0;
      for (int id = 0; id < 3; ++id) {
        if (id != frozen) ++workers[id].heartbeats;
        if (id != unheard || tick == 0) watchdog.observe(id, workers[id], Seconds(time));
      }
      if (std::optional<Alarm> alarm = watchdog.check()) return alarm;
      between();
    }
    return std::nullopt;
  }

  std::vector<WorkerStatus> workers;
  Deadlines deadlines;
  std::optional<int> frozen, unheard, finished;
  double time = 0;
};

TEST_F(WatchdogTest, NamesAFrozenWorkerWithinThreeSeconds) {
  frozen = 1;
  const Alarm alarm = watch(2.5).value();
  EXPECT_EQ(alarm.kind, Alarm::Kind::frozen);
  EXPECT_THAT(alarm.culprits, ElementsAre(1));
  EXPECT_THAT(alarm.message, HasSubstr("in all_reduce of 64 B"));
}

TEST_F(WatchdogTest, WaitsForAWorkerThatTheKernelCannotRun) {
  frozen = 1;
  workers[1].is_starved = true;
  EXPECT_FALSE(watch(50, [&] { ++workers[0].progress; }));
  EXPECT_EQ(watch(61, [&] { ++workers[0].progress; }).value().kind, Alarm::Kind::frozen);
}

TEST_F(WatchdogTest, NeverKillsOneThatIsOnlySlow) {
  for (const Phase phase : {Phase::compute, Phase::input, Phase::user_code, Phase::saving}) {
    workers[2].phase_info = {.phase = phase};
    EXPECT_FALSE(watch(10'000));
  }
}

TEST_F(WatchdogTest, WaitsForACollectiveThatMovesBytes) {
  EXPECT_FALSE(watch(1000, [&] { ++workers[0].traffic; }));
}

TEST_F(WatchdogTest, WithATimeoutNamesTheOneThatIsStuckAndNotThoseWhoWait) {
  deadlines.timeout = Seconds(25);
  for (const auto& [phase, words] : {std::pair(Phase::compute, "computing 'gru'"),
                                     std::pair(Phase::input, "waiting for input")}) {
    workers[2].phase_info = {.phase = phase, .subject = {"gru"}};
    const Alarm alarm = watch(30).value();
    EXPECT_EQ(alarm.kind, Alarm::Kind::stuck);
    EXPECT_THAT(alarm.culprits, ElementsAre(2));
    EXPECT_THAT(alarm.message, HasSubstr(words));
  }
}

TEST_F(WatchdogTest, NamesOneThatIsStuckInACollectiveWhichTheOthersHaveLeft) {
  waits_in(0, sum(10));
  waits_in(2, sum(10));
  EXPECT_THAT(watch(30).value().culprits, ElementsAre(1));
}

TEST_F(WatchdogTest, LooksAtTheDeviceWhenTheHostHasRunAhead) {
  for (WorkerStatus& worker : workers) {
    worker.phase_info.phase = Phase::compute;
    worker.backlog = Backlog::communication;
  }
  EXPECT_EQ(watch(30).value().kind, Alarm::Kind::link);
  workers[1].backlog = Backlog::compute;
  EXPECT_FALSE(watch(1000));
  deadlines.timeout = Seconds(25);
  EXPECT_THAT(watch(30).value().culprits, ElementsAre(1));
}

TEST_F(WatchdogTest, NamesTheFirstPairThatHangs) {
  waits_in(0, {.kind = Kind::exchange, .peer = 2});
  waits_in(2, {.kind = Kind::exchange, .peer = 0});
  waits_in(1, {.kind = Kind::exchange, .peer = 2});
  const Alarm alarm = watch(30).value();
  EXPECT_EQ(alarm.kind, Alarm::Kind::link);
  EXPECT_THAT(alarm.culprits, ElementsAre(0, 2));
}

TEST_F(WatchdogTest, NamesTheLinkOfAPairThatACollectiveWaitsFor) {
  for (const int id : {0, 2}) {
    workers[id].collectives = {sum(8)};
    waits_in(id, {.kind = Kind::exchange, .peer = 2 - id});
  }
  const Alarm alarm = watch(30).value();
  EXPECT_EQ(alarm.kind, Alarm::Kind::link);
  EXPECT_THAT(alarm.culprits, ElementsAre(0, 2));
}

TEST_F(WatchdogTest, AllowsTenStepsTimeIfThatIsLonger) {
  workers[0].step_seconds = 20;
  ASSERT_TRUE(watch(200));
  EXPECT_GT(time, 150);
  deadlines.timeout = Seconds(3);
  EXPECT_TRUE(watch(3));
}

TEST_F(WatchdogTest, AllowsLongerThroughTheFirstStep) {
  for (WorkerStatus& worker : workers) worker.step_seconds = 0;
  ASSERT_TRUE(watch(300));
  EXPECT_GT(time, 120);
}

TEST_F(WatchdogTest, IsQuietWhileAnyoneGetsOn) {
  EXPECT_FALSE(watch(1000, [&] { ++workers[0].progress; }));
}

TEST_F(WatchdogTest, DoesNotJudgeAWorkerThatItHasNoNewsOf) {
  unheard = 1;
  EXPECT_FALSE(watch(1000));
}

TEST_F(WatchdogTest, NamesTheOneThatCalledAnotherCollective) {
  waits_in(1, sum(9, 1, 12));
  const Alarm alarm = watch(2).value();
  EXPECT_EQ(alarm.kind, Alarm::Kind::mismatch);
  EXPECT_THAT(alarm.culprits, ElementsAre(1));
  EXPECT_THAT(alarm.message, HasSubstr("b called all_reduce of 12 B, where a and c called"));
}

TEST_F(WatchdogTest, SeesTwoWaitingInDifferentGroups) {
  waits_in(1, sum(5, 2));
  for (const int id : {0, 2}) workers[id].collectives.push_back(sum(4, 2));
  EXPECT_EQ(watch(2).value().kind, Alarm::Kind::mismatch);
}

TEST_F(WatchdogTest, SeesThatOneHasLeftEarly) {
  finished = 2;
  workers[2].collectives = {sum(8)};
  EXPECT_THAT(watch(2).value().culprits, ElementsAre(2));
}

TEST(Heartbeat, NeverShowsHalfAnEntry) {
  const Descriptor file = Heartbeat::make_file();
  Heartbeat heartbeat(file.get());
  constexpr int64_t kEntries = 200'000;
  const std::jthread writer([&] {
    for (int64_t i = 1; i <= kEntries; ++i) {
      heartbeat.begin_collective(sum(i, i, i));
      heartbeat.enter({.step = i, .call = sum(i, i, i)});
    }
  });
  for (WorkerStatus status; status.phase_info.step < kEntries;) {
    status = heartbeat.read();
    ASSERT_EQ(status.phase_info.call.bytes, status.phase_info.step);
    for (const CommCall& call : status.collectives) {
      ASSERT_EQ(call, sum(call.number, call.number, call.number));
    }
  }
}

}  // namespace
}  // namespace abreast::engine::testing
