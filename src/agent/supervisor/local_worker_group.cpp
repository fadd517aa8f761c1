#include "agent/supervisor/local_worker_group.h"

#include <sys/wait.h>

#include <algorithm>

#include "agent/cluster/selection.h"
#include "base/text.h"
#include "core/job/worker_env.h"

namespace abreast::engine {

LocalWorkerGroup::LocalWorkerGroup(const WorkerSpec& worker_spec, int task, Job job,
                                   const std::vector<std::string>& environment)
    : host_(worker_spec.host), memory_kills_(host_.out_of_memory_kills()) {
  const Files given = std::exchange(job.files, worker_spec.files);
  job.files.checkpoint = given.checkpoint;
  job.files.predictions = given.predictions;
  const Descriptor job_file = anonymous_file("abreast-job");
  write_at(job_file.get(), 0, encode(job), "the job");
  std::vector shared{job_file.get(), given.checkpoint.descriptor, given.predictions.descriptor};
  std::erase(shared, -1);
  const Descriptor common = anonymous_file("abreast-shared");
  shared.push_back(common.get());
  for (const Descriptor& file : worker_spec.descriptors) shared.push_back(file.get());

  for (int id = 0; id < std::ssize(job.attempt.topology.ranks); ++id) {
    if (job.attempt.topology.ranks[id].task != task) continue;
    auto [ours, theirs] = make_socket_pair();
    const Descriptor heartbeat = Heartbeat::make_file();
    const WorkerEnv env{id, job_file.get(), theirs.get(), heartbeat.get(), common.get()};
    const Device& device = job.attempt.topology.ranks[id].device;
    ProcessSpec spec{worker_spec.worker_command, environment, device.cores, shared};
    if (device.is_gpu()) {
      const std::string setting = own_gpu_first(worker_spec.visible_gpus, device.gpu);
      spec.environment.push_back(setting);
      spec.environment.push_back(WorkerEnv::kSpare + setting);
    } else if (job.task != Task::survey_gpus) {
      spec.environment.emplace_back("CUDA_VISIBLE_DEVICES=");  // for a script that asks
    }
    // Without this, each Python worker, and each restart, would iterate over a set of strings in an
    // order of its own.
    const char* hash_seed = std::getenv("PYTHONHASHSEED");
    if (hash_seed == nullptr || !parse_number<int64_t>(hash_seed))
      spec.environment.emplace_back("PYTHONHASHSEED=0");
    spec.environment.push_back(fmt::format("{}={}", WorkerEnv::kVariable, env.text()));
    spec.descriptors.insert(spec.descriptors.end(), {theirs.get(), heartbeat.get()});
    members_.emplace_back(id, std::move(ours), heartbeat.get(), spec);
  }
}

void LocalWorkerGroup::add_interests(std::vector<pollfd>& interests) const {
  for (const Member& member : members_) interests.push_back(member.channel.interest());
}

WorkerStatus LocalWorkerGroup::sample(Member& member) {
  WorkerStatus status = member.heartbeat.read();
  const Process::Activity activity = member.process.activity();
  status.process = member.process.pid();
  status.is_stopped = activity.is_stopped;
  // A worker sends no heartbeat while it loads its libraries, so the kernel's figures stand in for
  // one.
  if (status.heartbeats == 0) {
    status.heartbeats = activity.is_stopped ? member.early_beats : --member.early_beats;
    status.progress = -activity.work;
  }
  return status;
}

std::vector<WorkerEvent> LocalWorkerGroup::collect(Seconds now) {
  constexpr Seconds kBetweenSamples{0.2};
  std::vector<WorkerEvent> said;
  bool is_sample_due = now >= next_sample_;
  for (Member& member : members_) {
    // The process is polled first: if it has ended, all that it sent is in the socket by now.
    const std::optional<int> status = member.process.poll();
    member.channel.pump();
    while (const std::optional<std::string> frame = member.channel.next()) {
      MessageReceived events{.worker = member.id};
      events.message = decode_worker_message(*frame);
      is_sample_due |= std::holds_alternative<Failed>(events.message) ||
                       std::holds_alternative<Finished>(events.message);
      said.emplace_back(std::move(events));
    }
    if (!status || std::exchange(member.is_death_reported, true)) continue;
    const bool was_killed = WIFSIGNALED(*status) && WTERMSIG(*status) == SIGKILL;
    said.emplace_back(
        WorkerDied{member.id, *status, was_killed && host_.out_of_memory_kills() > memory_kills_});
    is_sample_due = true;
  }
  if (!is_sample_due) return said;
  next_sample_ = now + kBetweenSamples;
  std::vector<WorkerEvent> events;
  events.reserve(members_.size() + said.size());
  for (Member& member : members_) events.emplace_back(StatusSampled{member.id, sample(member)});
  std::ranges::move(said, std::back_inserter(events));
  return events;
}

void LocalWorkerGroup::tell(int worker, const SupervisorMessage& order) {
  const auto member = std::ranges::find(members_, worker, &Member::id);
  if (member != members_.end()) member->channel.send(encode(order));
}

void LocalWorkerGroup::kill() {
  for (Member& member : members_) member.process.kill();
}

std::vector<int> LocalWorkerGroup::survivors() {
  std::vector<int> ids;
  for (Member& member : members_) {
    if (!member.process.poll()) ids.push_back(member.id);
  }
  return ids;
}

WorkerMessage run_helper_job(const std::vector<std::string>& worker_command, Job job,
                             Seconds deadline, EventLoop& event_loop) {
  job.attempt.topology.ranks.resize(1);
  LocalWorkerGroup local_workers({.worker_command = worker_command}, 0, std::move(job), {});
  std::optional<WorkerEvent> outcome;
  for (const Seconds end = event_loop.now() + deadline;
       !outcome && event_loop.now() < end && !event_loop.stop_request();) {
    std::vector<pollfd> interests;
    local_workers.add_interests(interests);
    event_loop.wait(interests);
    for (WorkerEvent& events : local_workers.collect(event_loop.now())) {
      if (!outcome && !std::holds_alternative<StatusSampled>(events)) outcome = std::move(events);
    }
  }
  local_workers.kill();
  for (const Seconds end = event_loop.now() + Seconds(2);
       !local_workers.survivors().empty() && event_loop.now() < end;) {
    event_loop.wait();
  }
  event_loop.throw_if_interrupted();
  if (!outcome) {
    throw Error(Failure::device, "there was no answer within {}", format_seconds(deadline.count()));
  }
  if (const auto* died = std::get_if<WorkerDied>(&*outcome)) {
    throw Error(Failure::device, "the worker {}", describe_end(died->wait_status));
  }
  WorkerMessage& answer = std::get<MessageReceived>(*outcome).message;
  if (const auto* failed = std::get_if<Failed>(&answer)) {
    throw Error(failed->failure, "{}", failed->message);
  }
  return std::move(answer);
}

}  // namespace abreast::engine
