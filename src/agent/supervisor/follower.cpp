#include "agent/supervisor/follower.h"

#include "agent/supervisor/join.h"
#include "agent/supervisor/peer.h"
#include "base/overloaded.h"
#include "base/socket.h"

namespace abreast::engine {
namespace {

// A session lasts as long as one connection to the chief.
class FollowerSession {
 public:
  FollowerSession(const NodeContext& node, FrameStream stream, EventLoop& event_loop,
                  Console& console)
      : node_(node),
        event_loop_(event_loop),
        console_(console),
        address_(own_end(stream.descriptor()).host),
        chief_(std::move(stream), event_loop.now(), node.deadlines.silence()) {}

  // Returns nothing if the chief was lost. Either way the workers have been ended.
  std::optional<JobResult> run() {
    NodeResources resources = node_.resources;
    resources.address = address_;
    chief_.send(resources);
    while (!result_ && !chief_.loss()) {
      if (const std::optional<int> signal = event_loop_.stop_request(); signal && !is_leaving_) {
        is_leaving_ = true;
        chief_.send(Leaving{*signal});
      }
      if (is_leaving_ && !local_workers_) break;
      turn();
    }
    if (local_workers_ && !death_deadline_) begin_halt();
    while (local_workers_) {
      event_loop_.wait();
      see_to_halt();
    }
    return result_;
  }

  std::string loss() const { return chief_.loss().value_or(""); }

 private:
  void turn() {
    std::vector interests{chief_.interest()};
    if (local_workers_ && !death_deadline_) local_workers_->add_interests(interests);
    event_loop_.wait(interests);
    for (AgentMessage& message : chief_.pump(event_loop_.now())) obey(message);
    if (death_deadline_) {
      see_to_halt();
      return;
    }
    if (!local_workers_) return;
    for (WorkerEvent& events : local_workers_->collect(event_loop_.now())) {
      const auto* said = std::get_if<MessageReceived>(&events);
      const auto* saved = said != nullptr ? std::get_if<Saved>(&said->message) : nullptr;
      const Descriptor staging_file = saved != nullptr ? std::move(staging_file_) : Descriptor();
      if (staging_file.is_open() && saved->problem.empty()) {
        chief_.send_file(staging_file.get(), std::move(events));
      } else {
        chief_.send(std::move(events));
      }
    }
  }

  // Only the chief writes to --out, which may or may not be the same folder here.
  void obey(AgentMessage& message) {
    std::visit(Overloaded{[&](Start& start) { begin(start); },
                          [&](Tell& tell) {
                            if (local_workers_) local_workers_->tell(tell.worker, tell.order);
                          },
                          [&](OpenStagingFile& open) {
                            staging_file_ = temporary_file();
                            if (local_workers_)
                              local_workers_->tell(open.worker,
                                                   StagingFile{shared_path(staging_file_.get())});
                          },
                          [&](Chunk& chunk) {
                            if (chunk.offset == 0) checkpoint_ = temporary_file();
                            write_at(checkpoint_.get(), chunk.offset, chunk.bytes,
                                     "the checkpoint to TMPDIR");
                          },
                          [&](Halt&) { begin_halt(); },
                          [&](JobResult& result) { result_ = result; }, [](auto&) {}},
               message);
  }

  void begin(Start& start) {
    const Descriptor checkpoint = std::move(checkpoint_);
    Job& job = start.job;
    job.files.checkpoint.descriptor = job.resumes() ? checkpoint.get() : -1;
    std::vector<std::string> devices;
    for (const RankInfo& info : job.attempt.topology.ranks) {
      if (info.task == node_.cluster.rank) devices.push_back(info.device.name());
    }
    console_.say(fmt::format("{} works on {}; the chief shows the progress",
                             node_.cluster.task_name(node_.cluster.rank),
                             fmt::join(devices, ", ")));
    local_workers_.emplace(node_.worker_spec, node_.cluster.rank, std::move(job),
                           start.environment);
  }

  void begin_halt() {
    chief_.cancel_file();
    if (local_workers_) local_workers_->kill();
    death_deadline_ = event_loop_.now() + node_.deadlines.death();
  }

  void see_to_halt() {
    const std::vector<int> survivors =
        local_workers_ ? local_workers_->survivors() : std::vector<int>();
    if (!survivors.empty() && event_loop_.now() < *death_deadline_) return;
    chief_.send(Halted{survivors});
    local_workers_.reset();
    death_deadline_.reset();
  }

  const NodeContext& node_;
  EventLoop& event_loop_;
  Console& console_;
  std::string address_;  // of the interface that routes to the chief
  Peer chief_;
  std::optional<LocalWorkerGroup> local_workers_;
  std::optional<Seconds> death_deadline_;  // while it halts
  Descriptor checkpoint_;
  Descriptor staging_file_;
  bool is_leaving_ = false;
  std::optional<JobResult> result_;
};

}  // namespace

void follow(const NodeContext& node, EventLoop& event_loop, Console& console) {
  for (Seconds deadline = node.deadlines.first_arrival();;
       deadline = node.deadlines.return_of_host()) {
    FollowerSession service(
        node, join_chief(node.cluster, node.credentials, deadline, event_loop, console), event_loop,
        console);
    const std::optional<JobResult> result = service.run();
    event_loop.throw_if_interrupted();
    if (!result) {
      console.say(fmt::format("warning: the chief at {} is lost: {}",
                              node.cluster.coordinator.front().text(), service.loss()));
      continue;
    }
    if (result->signal != 0) throw Interrupted(result->signal, " on the chief");
    if (!result->failure) return;
    throw Error(*result->failure, "{}", result->message).with_hint(result->hint);
  }
}

}  // namespace abreast::engine
