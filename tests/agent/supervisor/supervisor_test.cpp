// An attempt, over shell scripts for workers.

#include <sys/wait.h>

#include "agent/supervisor/attempt.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace abreast::engine::testing {
namespace {

using ::testing::ElementsAre;

class SupervisorTest : public ::testing::Test, AttemptDelegate {
 protected:
  // A command that sends a message.
  std::string say(const WorkerMessage& message) {
    AtomicFile file(folder.path() / std::to_string(++messages));
    write_frame(file.descriptor(), encode(message));
    file.commit();
    return fmt::format("cat '{}/{}' >&$line;", folder.path().string(), messages);
  }

  void give(const std::vector<std::string>& scripts) {
    std::string all = "IFS=, read -r id job line journal <<< $ABREAST_WORKER; case $id in ";
    for (size_t id = 0; id < scripts.size(); ++id)
      all += fmt::format("{}) {} ;; ", id, scripts[id]);
    node.worker_spec.worker_command = {"/bin/bash", "-c", all + "esac"};
  }

  // Runs one script for each worker.
  void run(const std::vector<std::string>& scripts) {
    give(scripts);
    Job job;
    job.attempt.topology.hosts = {{"here"}};
    job.attempt.topology.ranks.resize(scripts.size());
    Agent agent(node, event_loop, console);
    WorkerGroup group(agent);
    try {
      run_attempt(group, job, {}, *this);
    } catch (const Fault& fault) {
      cause = fault.cause();
      group.halt();
      throw;
    }
    group.halt();
  }

  void before_link_test() override { heard.emplace_back(-1, "link test"); }
  void take(int worker, WorkerMessage message) override {
    heard.emplace_back(worker, std::get<Event>(message).message);
  }
  Status update() override { return {.gives_up = event_loop.stop_request().has_value()}; }

  void TearDown() override { EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "a worker is left"; }

  static constexpr const char* kForEver = "exec sleep 1000";
  ScratchFolder folder;
  NodeContext node;
  EventLoop event_loop;
  Console console{stderr};
  int messages = 0;
  std::vector<std::pair<int, std::string>> heard;
  Cause cause;
};

TEST_F(SupervisorTest, PassesOnMessagesOfAnyLength) {
  const std::string text(5'000'000, 'x');
  run({say(Finished{}), say(Event{.message = text}) + say(Finished{})});
  EXPECT_TRUE(heard == decltype(heard)({{1, text}}));
}

TEST_F(SupervisorTest, StartsTheLinkTestWhenAllAreReady) {
  const std::string script = say(Ready{}) + "head -c 1 <&$line > /dev/null;" +
                             say(Event{.message = "told"}) + say(Finished{});
  run({script, say(Ready{}) + say(Finished{})});
  EXPECT_THAT(heard, ElementsAre(std::pair(-1, "link test"), std::pair(0, "told")));
}

TEST_F(SupervisorTest, EndsTheOthersWhenOneFails) {
  const Failed failed{.failure = Failure::memory, .message = "full", .step = 7};
  EXPECT_THAT([&] { run({kForEver, say(failed) + kForEver}); },
              fails_with(Failure::memory, "in step 7: full"));
  EXPECT_THAT(cause.workers, ElementsAre(1));
}

TEST_F(SupervisorTest, DoesNotTakeSilenceForSuccess) {
  EXPECT_THAT([&] { run({kForEver, "exit 0"}); }, fails_with(Failure::internal, "with status 0"));
}

TEST_F(SupervisorTest, TellsACrashFromAKill) {
  EXPECT_THAT([&] { run({"kill -KILL $$"}); }, fails_with(Failure::device, "SIGKILL"));
  EXPECT_EQ(cause.kind, Cause::Kind::killed);
  EXPECT_THAT([&] { run({"ulimit -c 0; kill -SEGV $$"}); },
              fails_with(Failure::internal, "SIGSEGV"));
  EXPECT_EQ(cause.kind, Cause::Kind::crashed);
}

TEST_F(SupervisorTest, KnowsWhenTheKernelKilledForMemory) {
  node.worker_spec.host.root = folder.path();
  const std::string counts = folder.write("proc/vmstat", "oom_kill 4\n");
  EXPECT_THAT([&] { run({"echo oom_kill 5 > " + counts + "; kill -KILL $$"}); },
              fails_with(Failure::memory, "by the kernel for lack of memory"));
  EXPECT_THAT([&] { run({"kill -KILL $$"}); }, fails_with(Failure::device, "SIGKILL"));
}

TEST_F(SupervisorTest, BlamesTheOneThatDiedAndNotThoseWhoNoticedFirst) {
  const std::string noticed =
      say(Failed{.failure = Failure::device, .message = "reset by peer", .caused_by_peer = true});
  const std::string flag = (folder.path() / "noticed").string();
  EXPECT_THAT(
      [&] {
        run({noticed + ": > " + flag,
             fmt::format("until [ -e {} ]; do :; done; kill -9 $$", flag)});
      },
      fails_with(Failure::device, "SIGKILL"));
  EXPECT_THAT([&] { run({noticed, kForEver}); }, fails_with(Failure::device, "reset by peer"));
}

TEST_F(SupervisorTest, KeepsDeadlinesBeforeAWorkerCanSpeak) {
  node.deadlines.timeout = Seconds(1);
  EXPECT_THAT([&] { run({kForEver}); }, fails_with(Failure::device, "stuck: it has been starting"));
  EXPECT_THAT([&] { run({"kill -STOP $$"}); },
              fails_with(Failure::device, "frozen: it has been stopped"));
}

TEST_F(SupervisorTest, KeepsADeadlineForAnErrand) {
  give({kForEver});
  EXPECT_THAT(
      [&] { run_helper_job(node.worker_spec.worker_command, {}, Seconds(0.05), event_loop); },
      fails_with(Failure::device, "no answer within"));
}

TEST_F(SupervisorTest, KeepsADeadlineForADisk) {
  node.deadlines.timeout = Seconds(0.2);
  Agent agent(node, event_loop, console);
  WorkerGroup group(agent);
  const auto release = std::make_shared<std::promise<void>>();
  const BackgroundTask::Tick hang = [release] { release->get_future().wait(); };
  EXPECT_THAT([&] { group.finish(BackgroundTask([hang](const auto&) { hang(); }), "writing"); },
              fails_with(Failure::device, "has made no progress"));
  release->set_value();
}

TEST_F(SupervisorTest, HearsASignalThatItsWorkersIgnore) {
  run({std::string("kill -TERM $$; kill -TERM $PPID; ") + kForEver});
  EXPECT_EQ(event_loop.stop_request(), SIGTERM);
}

}  // namespace
}  // namespace abreast::engine::testing
