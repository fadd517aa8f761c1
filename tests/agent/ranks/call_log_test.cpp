#include "agent/ranks/call_log.h"

#include <gmock/gmock.h>

namespace abreast::engine {
namespace {

using testing::HasSubstr;
using testing::Optional;

class CallLogTest : public testing::Test {
 protected:
  void begin(int rank, const char* operation, const char* line) {
    log.begin(rank, "", {.first = counts[rank], .operation = operation, .line = line});
  }
  void call(int rank, const char* operation, const char* line, double arrival = 0) {
    begin(rank, operation, line);
    log.end(rank, "", ++counts[rank], arrival);
  }
  void all_call(const char* operation, const char* line) {
    for (int rank = 0; rank < 3; ++rank) call(rank, operation, line);
  }

  CallLog log{{0, 1, 2}};
  std::array<int64_t, 3> counts{};
};

TEST_F(CallLogTest, TheSameCallOnOtherLinesIsNoMismatch) {
  call(0, "barrier", "a.py:1");
  call(1, "barrier", "a.py:9");
  call(2, "barrier", "a.py:9");
  EXPECT_EQ(log.mismatch(true), std::nullopt);
}

TEST_F(CallLogTest, TheMinorityIsBlamed) {
  begin(0, "barrier", "a.py:2");
  begin(1, "all_gather", "a.py:1");
  begin(2, "all_gather", "a.py:1");
  EXPECT_THAT(log.mismatch(false), Optional(HasSubstr("rank 0 skipped the all_gather at a.py:1")));
}

TEST_F(CallLogTest, ASkipBetweenLikeCallsShowsInEarlierRounds) {
  for (const char* line : {"a.py:1", "a.py:2", "a.py:3", "a.py:1"}) all_call("barrier", line);
  call(0, "barrier", "a.py:2");
  call(1, "barrier", "a.py:2");
  call(2, "barrier", "a.py:3");
  EXPECT_THAT(log.mismatch(false), Optional(HasSubstr("rank 2 skipped the barrier at a.py:2")));
}

TEST_F(CallLogTest, ARankThatIsLateHoldsUpTheOthers) {
  all_call("barrier", "a.py:1");
  begin(0, "barrier", "a.py:5");
  begin(2, "barrier", "a.py:5");
  EXPECT_EQ(log.mismatch(false), std::nullopt);
  EXPECT_THAT(log.holdup({{0, "a.py:5"}, {1, "a.py:3"}, {2, "a.py:5"}}),
              Optional(HasSubstr("rank 1 is at a.py:3")));
}

TEST_F(CallLogTest, WaitingIsChargedToTheLastToArrive) {
  all_call("barrier", "a.py:1");
  call(0, "barrier", "a.py:2", 10);
  call(1, "barrier", "a.py:2", 14);
  call(2, "barrier", "a.py:2", 12);
  ASSERT_EQ(log.delays().size(), 1);
  EXPECT_DOUBLE_EQ(log.delays().at(1).seconds, 3);
}

}  // namespace
}  // namespace abreast::engine
