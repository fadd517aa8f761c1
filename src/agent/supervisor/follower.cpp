#include "agent/supervisor/follower.h"

#include <algorithm>

#include "agent/supervisor/peer.h"
#include "base/overloaded.h"
#include "base/socket.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

// It lasts as long as one connection to the chief.
class Following {
 public:
  Following(Agent& agent, Welcome welcome)
      : agent_(agent),
        event_loop_(agent.event_loop),
        endpoint_(welcome.chief),
        address_(own_end(welcome.stream.descriptor()).host),
        chief_(std::move(welcome.stream), event_loop_.now(), agent.context.deadlines.silence()) {}

  // Returns nothing if the chief was lost. Either way the workers have been halted.
  std::optional<JobResult> run() {
    NodeResources resources = agent_.context.resources;
    resources.address = address_;
    chief_.send(agent_.view);
    send_holding();
    chief_.send(resources);
    while (!result_ && !chief_.loss()) {
      if (const std::optional<int> signal = event_loop_.stop_request(); signal && !is_leaving_) {
        is_leaving_ = true;
        chief_.send(Leaving{*signal});
      }
      if (is_leaving_ && !agent_.workers.is_working()) break;
      turn();
    }
    if (agent_.workers.is_working() && !agent_.workers.is_halting())
      begin_halt({result_ ? Halt::Mode::kill : Halt::Mode::keep});
    for (see_to_halt(); agent_.workers.is_halting(); see_to_halt()) {
      std::vector<pollfd> interests;
      agent_.workers.add_interests(interests);
      event_loop_.wait(interests);
    }
    return result_;
  }

  std::string loss() const { return chief_.loss().value_or(""); }

 private:
  void turn() {
    std::vector interests{chief_.interest()};
    agent_.workers.add_interests(interests);
    agent_.listener->add_interests(interests);
    event_loop_.wait(interests);
    agent_.listener->update(event_loop_.now(), [&](const Hello&, const Endpoint&) {
      return Admission{.kind = Admission::Kind::not_now, .chief = endpoint_};
    });
    for (AgentMessage& message : chief_.pump(event_loop_.now())) obey(message);
    see_to_halt();
    for (WorkerEvent& event : agent_.workers.collect(event_loop_.now())) {
      const auto* said = std::get_if<MessageReceived>(&event);
      const auto* saved = said != nullptr ? std::get_if<Saved>(&said->message) : nullptr;
      const Descriptor staging_file = saved != nullptr ? std::move(staging_file_) : Descriptor();
      if (staging_file.is_open() && saved->problem.empty()) {
        chief_.send_file(staging_file.get(), std::move(event));
      } else {
        chief_.send(std::move(event));
      }
    }
  }

  // Only the chief writes to --out, which may or may not be the same folder here.
  void obey(AgentMessage& message) {
    std::visit(
        Overloaded{[&](Start& start) { begin(start); },
                   [&](Tell& tell) { agent_.workers.tell(tell.worker, tell.order); },
                   [&](OpenStagingFile& open) {
                     staging_file_ = temporary_file();
                     agent_.workers.tell(open.worker,
                                         StagingFile{shared_path(staging_file_.get())});
                   },
                   [&](Chunk& chunk) { store(chunk); },
                   [&](Backup& backup) {
                     if (received_.is_open())
                       agent_.hold(take_received(std::move(backup.manifest)));
                     send_holding();
                   },
                   [&](Fetch&) { chief_.send_file(agent_.newest()->state.get(), Fetched{}); },
                   [&](View& view) { chief_.send(agent_.view = std::move(view)); },
                   [&](Halt& halt) { begin_halt(halt); },
                   [&](JobResult& result) { result_ = result; }, [](auto&) {}},
        message);
  }

  // A backup that does not fit is no reason to stop.
  void store(const Chunk& chunk) try {
    if (chunk.offset == 0) received_ = temporary_file();
    if (received_.is_open())
      write_at(received_.get(), chunk.offset, chunk.bytes, "the checkpoint to TMPDIR");
  } catch (const Error& error) {
    received_ = Descriptor();
    problem_ = error.what();
    agent_.console.say("warning: " + problem_);
  }

  CheckpointPtr take_received(Manifest manifest) {
    return std::make_shared<Checkpoint>(
        Checkpoint{.manifest = std::move(manifest), .state = std::move(received_)});
  }

  void send_holding() {
    const CheckpointPtr& newest = agent_.newest();
    chief_.send(newest ? Holding{newest->manifest, newest->samples, newest == agent_.held}
                       : Holding());
  }

  void begin(Start& start) {
    Job& job = start.job;
    if (job.resumes() && !received_.is_open()) throw bad_input("{}", problem_);
    for (const std::string& setting : start.environment) {
      if (!is_route_setting(setting))
        throw Error(Failure::device, "the chief asked for {}, which no route sets",
                    printable(setting));
    }
    job.files.predictions.descriptor = -1;  // the number is one of the chief's
    const CheckpointPtr from = take_received(std::move(start.manifest));
    // The job goes on from here, whatever this task had before.
    agent_.stored.reset();
    agent_.held = job.resumes() ? from : nullptr;
    std::vector<std::string> devices;
    for (const RankInfo& info : job.attempt.topology.ranks) {
      if (info.task == agent_.rank()) devices.push_back(info.device.name());
    }
    agent_.console.say(fmt::format("{} works on {}; the chief shows the progress",
                                   agent_.context.cluster.task_name(agent_.rank()),
                                   fmt::join(devices, ", ")));
    agent_.workers.start(std::move(job), start.environment, from);
  }

  void begin_halt(const Halt& halt) {
    chief_.cancel_file();
    agent_.workers.begin_halt(halt, agent_.context.deadlines.death(), event_loop_.now());
  }

  void see_to_halt() {
    const std::optional<HaltResult> result = agent_.workers.continue_halt(event_loop_.now());
    if (!result) return;
    agent_.hold(result->rescued);
    send_holding();
    chief_.send(Halted{result->unkillable});
  }

  Agent& agent_;
  EventLoop& event_loop_;
  Endpoint endpoint_;
  std::string address_;  // of the interface that routes to the chief
  Peer chief_;
  Descriptor received_;
  std::string problem_;  // with that file
  Descriptor staging_file_;
  bool is_leaving_ = false;
  std::optional<JobResult> result_;
};

}  // namespace

Welcome join_chief(Agent& agent, Seconds deadline) {
  using Stage = Dialer::Obstacle::Stage;
  const Cluster& cluster = agent.context.cluster;
  EventLoop& event_loop = agent.event_loop;
  Dialer dialer(agent.context.credentials.key);
  for (const Endpoint& endpoint : cluster.coordinator) dialer.add(endpoint);
  const auto obstacle = [&] {
    const auto& [stage, text, hint] = dialer.obstacle();
    if (stage == Stage::none) return std::string("there is no answer");
    return stage < Stage::not_now
               ? text
               : fmt::format("{} was turned away: {}", cluster.task_name(cluster.rank), text);
  };
  const std::string chief = cluster.coordinator.front().text();
  const Seconds end = event_loop.now() + deadline;
  for (Seconds next_word = event_loop.now() + Seconds(1); event_loop.now() < end;) {
    if (std::optional<Welcome> welcome = dialer.update(event_loop.now(), agent.hello()))
      return std::move(*welcome);
    if (dialer.obstacle().stage == Stage::refused)
      throw bad_input("{}", obstacle()).with_hint(dialer.obstacle().hint);
    if (event_loop.now() >= next_word) {
      agent.console.say(fmt::format("waiting for the chief at {}: {}", chief, obstacle()));
      next_word = event_loop.now() + Seconds(15);
    }
    std::vector<pollfd> interests;
    dialer.add_interests(interests);
    event_loop.wait(interests);
    event_loop.throw_if_interrupted();
  }
  throw Error(Failure::device, "the chief at {} was not reached within {}: {}", chief,
              format_seconds(deadline.count()), obstacle())
      .with_hint("see the chief's own log; if it is only late, raise --wait-for-hosts");
}

bool follow(Agent& agent, Welcome welcome) {
  const std::string chief = welcome.chief.text();
  Following following(agent, std::move(welcome));
  const std::optional<JobResult> result = following.run();
  agent.event_loop.throw_if_interrupted();
  if (!result) {
    agent.console.say(fmt::format("warning: the chief at {} is lost: {}", chief, following.loss()));
    return false;
  }
  if (result->signal != 0) throw Interrupted(result->signal, " on the chief");
  if (result->failure) throw Error(*result->failure, "{}", result->message).with_hint(result->hint);
  return true;
}

}  // namespace abreast::engine
