#include "agent/supervisor/recovery.h"

#include "agent/supervisor/link_history.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace abreast::engine::testing {
namespace {

using Kind = Cause::Kind;

class RecoveryTest : public ::testing::Test {
 protected:
  RecoveryAction after(Cause cause) {
    return recovery.decide({Error(Failure::device, "fault"), std::move(cause)}, situation);
  }

  std::vector<RankInfo> ranks{
      {.key = "cpu"}, {.device = {.gpu = 0}, .key = "0"}, {.device = {.gpu = 1}, .key = "1"}};
  Recovery::Situation situation{.ranks = ranks};
  Recovery recovery{5};
};

TEST_F(RecoveryTest, DropsADeviceAtItsThirdFailure) {
  EXPECT_EQ(after({Kind::killed, {1}}), RecoveryAction::restart);
  EXPECT_EQ(after({Kind::stuck, {1}}), RecoveryAction::restart);
  EXPECT_EQ(after({Kind::frozen, {0}}), RecoveryAction::restart);
  EXPECT_EQ(after({Kind::error, {1}}), RecoveryAction::drop_device);
}

TEST_F(RecoveryTest, IsBoundedButForgives) {
  for (int i = 0; i < 5; ++i) EXPECT_EQ(after({Kind::host}), RecoveryAction::restart);
  EXPECT_EQ(after({Kind::host}), RecoveryAction::give_up);
  EXPECT_TRUE(recovery.is_exhausted());
  situation.now = Seconds(3601);
  EXPECT_EQ(after({Kind::host}), RecoveryAction::restart);
}

TEST_F(RecoveryTest, DoesNotRetryWhatWouldRepeat) {
  EXPECT_EQ(after({Kind::error}), RecoveryAction::give_up);
  EXPECT_EQ(after({Kind::error, {0}}), RecoveryAction::give_up);
  EXPECT_EQ(after({Kind::mismatch, {1}}), RecoveryAction::give_up);
  EXPECT_EQ(after({Kind::error, {1}, 7, "assertion"}), RecoveryAction::restart);
  EXPECT_EQ(after({Kind::error, {2}, 7, "assertion"}), RecoveryAction::give_up);
  EXPECT_FALSE(recovery.is_exhausted());
}

TEST_F(RecoveryTest, BlamesTheRouteForAllInTheLinkTestButAKill) {
  situation.has_another_route = true;
  for (const Kind kind : {Kind::link, Kind::crashed, Kind::frozen, Kind::stuck}) {
    EXPECT_EQ(after({.kind = kind, .workers = {1}, .in_link_test = true}),
              RecoveryAction::change_route);
  }
  EXPECT_EQ(after({.kind = Kind::killed, .workers = {1}, .in_link_test = true}),
            RecoveryAction::restart);
  situation.has_another_route = false;
  EXPECT_EQ(after({.kind = Kind::link, .in_link_test = true}), RecoveryAction::give_up);
}

TEST_F(RecoveryTest, LeavesARouteThatHangsTwiceInTraining) {
  situation.has_another_route = true;
  EXPECT_EQ(after({Kind::link}), RecoveryAction::restart);
  EXPECT_EQ(after({Kind::link}), RecoveryAction::change_route);
}

TEST(LinkHistory, TakesAnAttemptForAFailureOnlyOnceItsJobHasGone) {
  const ScratchFolder folder;
  const LinkHistory other_job(folder.path(), "cards");
  {
    LinkHistory job(folder.path(), "cards");
    job.begin_attempt("NCCL");
    EXPECT_FALSE(other_job.failure("NCCL"));
  }
  EXPECT_THAT(other_job.failure("NCCL").value(), ::testing::HasSubstr("in the middle"));
  EXPECT_FALSE(other_job.failure("NCCL without peer-to-peer"));
  EXPECT_FALSE(LinkHistory(folder.path(), "other cards").failure("NCCL"));
  other_job.forget_all();
  EXPECT_FALSE(other_job.failure("NCCL"));
}

TEST(LinkHistory, ReadsFormatOne) {
  const ScratchFolder folder;
  copy(Path(ABREAST_FIXTURES) / "link-1.json", folder.path() / "cards.nccl.0.json");
  EXPECT_THAT(LinkHistory(folder.path(), "cards").failure("NCCL").value(),
              ::testing::EndsWith("corrupted"));
}

}  // namespace
}  // namespace abreast::engine::testing
