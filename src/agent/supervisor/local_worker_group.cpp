#include "agent/supervisor/local_worker_group.h"

#include <sys/wait.h>

#include <algorithm>

#include "agent/cluster/selection.h"
#include "base/text.h"
#include "core/job/worker_env.h"

namespace abreast::engine {

void LocalWorkerGroup::start(Job job, const std::vector<std::string>& environment,
                             CheckpointPtr from) {
  from_ = std::move(from);
  has_callbacks_ = job.training.callback_level >= CallbackLevel::each_epoch;
  memory_kills_ = spec_.host.out_of_memory_kills();
  const Files given = std::exchange(job.files, spec_.files);
  job.files.checkpoint.name = given.checkpoint.name;
  job.files.predictions = given.predictions;
  job.attempt.checkpoint_path = job.resumes() ? shared_path(from_->state.get()) : "";
  job_file_ = anonymous_file("abreast-job");
  write_at(job_file_.get(), 0, encode(job), "the job");

  // NCCL reads its settings once in a process.
  const bool is_same_route = std::exchange(environment_, environment) == environment;
  if (fork_server_ && (!is_same_route || !fork_server_->is_ready())) fork_server_.reset();
  const Descriptor shared = anonymous_file("abreast-shared");
  std::list<LocalWorker> idle = std::exchange(workers_, {});
  for (int id = 0; id < std::ssize(job.attempt.topology.ranks); ++id) {
    const RankInfo& info = job.attempt.topology.ranks[id];
    if (info.task != task_) continue;
    const auto survivor = std::ranges::find(idle, info.key, &LocalWorker::key);
    if (survivor == idle.end() || !is_same_route || survivor->process->poll()) {
      start_worker(job, id, shared.get());
      continue;
    }
    survivor->id = id;
    survivor->state = LocalWorker::State::working;
    survivor->tell(Assignment{id, shared_path(job_file_.get())});
    workers_.splice(workers_.end(), idle, survivor);
  }
  for (LocalWorker& worker : idle) worker.kill();
  dismissed_.splice(dismissed_.end(), idle);
}

std::vector<std::string> LocalWorkerGroup::environment_for(const Job& job,
                                                           const Device& device) const {
  std::vector<std::string> environment = environment_;
  if (device.is_gpu()) {
    const std::string setting = own_gpu_first(spec_.visible_gpus, device.gpu);
    environment.push_back(setting);
    environment.push_back(WorkerEnv::kSpare + setting);
  } else if (job.task != Task::survey_gpus) {
    environment.emplace_back("CUDA_VISIBLE_DEVICES=");  // for a script that asks
  }
  // Without this, each Python worker, and each restart, would iterate over a set of strings in an
  // order of its own.
  const char* hash_seed = std::getenv("PYTHONHASHSEED");
  if (hash_seed == nullptr || !parse_number<int64_t>(hash_seed))
    environment.emplace_back("PYTHONHASHSEED=0");
  return environment;
}

void LocalWorkerGroup::start_worker(const Job& job, int id, int shared_file) {
  const RankInfo& info = job.attempt.topology.ranks[id];
  auto [ours, theirs] = make_socket_pair();
  const Descriptor heartbeat = Heartbeat::make_file();
  const WorkerEnv env{id, job_file_.get(), theirs.get(), heartbeat.get(), shared_file};
  ProcessSpec spec{spec_.worker_command,
                   environment_for(job, info.device),
                   info.device.cores,
                   {env.job, env.channel, env.heartbeat, env.shared}};
  std::unique_ptr<Process> process =
      fork_server_ ? fork_server_->fork({env, spec.environment, spec.cores}) : nullptr;
  if (!process) {
    spec.environment.push_back(fmt::format("{}={}", WorkerEnv::kVariable, env.text()));
    for (const Descriptor& file : spec_.descriptors) spec.descriptors.push_back(file.get());
    if (const int file = job.files.predictions.descriptor; file >= 0)
      spec.descriptors.push_back(file);
    process = spec_.is_reusable && !fork_server_ ? fork_server_.emplace().start_with(spec)
                                                 : std::make_unique<Process>(spec);
  }
  workers_.push_back(
      {id, info.key, FrameStream(std::move(ours)), Heartbeat(heartbeat.get()), std::move(process)});
}

void LocalWorkerGroup::add_interests(std::vector<pollfd>& interests) const {
  if (!is_working()) return;
  for (const LocalWorker& worker : workers_) interests.push_back(worker.channel.interest());
}

std::vector<WorkerEvent> LocalWorkerGroup::collect(Seconds now) {
  constexpr Seconds kBetweenSamples{0.2};
  if (fork_server_) fork_server_->update();
  dismissed_.remove_if([](LocalWorker& worker) { return worker.process->poll().has_value(); });
  if (!is_working() || is_halting()) return {};
  std::vector<WorkerEvent> said;
  bool is_sample_due = now >= next_sample_;
  for (LocalWorker& worker : workers_) {
    // The process is polled first: if it has ended, all that it sent is in the socket by now.
    const std::optional<int> status = worker.process->poll();
    for (WorkerMessage& message : worker.receive()) {
      is_sample_due |=
          std::holds_alternative<Failed>(message) || std::holds_alternative<Finished>(message);
      said.emplace_back(MessageReceived{worker.id, std::move(message)});
    }
    if (!status || std::exchange(worker.is_death_reported, true)) continue;
    const bool was_killed = WIFSIGNALED(*status) && WTERMSIG(*status) == SIGKILL;
    said.emplace_back(WorkerDied{worker.id, *status,
                                 was_killed && spec_.host.out_of_memory_kills() > memory_kills_});
    is_sample_due = true;
  }
  if (!is_sample_due) return said;
  next_sample_ = now + kBetweenSamples;
  std::vector<WorkerEvent> events;
  events.reserve(workers_.size() + said.size());
  for (LocalWorker& worker : workers_)
    events.emplace_back(StatusSampled{worker.id, worker.sample()});
  std::ranges::move(said, std::back_inserter(events));
  return events;
}

void LocalWorkerGroup::tell(int worker, const SupervisorMessage& order) {
  const auto found = std::ranges::find(workers_, worker, &LocalWorker::id);
  if (found != workers_.end() && found->state == LocalWorker::State::working) found->tell(order);
}

void LocalWorkerGroup::begin_halt(Halt halt, Seconds death_deadline, Seconds now) {
  if (halt.mode == Halt::Mode::keep && !spec_.is_reusable) halt.mode = Halt::Mode::rescue;
  halting_.emplace(workers_,
                   Halting::Settings{std::move(halt), from_ ? from_->manifest : Manifest(),
                                     has_callbacks_, spec_.host, death_deadline},
                   now);
}

std::optional<HaltResult> LocalWorkerGroup::continue_halt(Seconds now) {
  std::optional<HaltResult> result = halting_ ? halting_->update(now) : std::nullopt;
  if (!result) return std::nullopt;
  halting_.reset();
  from_.reset();
  return result;
}

void LocalWorkerGroup::kill(EventLoop& event_loop, Seconds death_deadline) {
  workers_.splice(workers_.end(), dismissed_);
  begin_halt({}, death_deadline, event_loop.now());
  while (!continue_halt(event_loop.now())) event_loop.wait();
}

WorkerMessage run_helper_job(const std::vector<std::string>& worker_command, Job job,
                             Seconds deadline, EventLoop& event_loop) {
  job.attempt.topology.ranks.resize(1);
  const WorkerSpec spec{.worker_command = worker_command};
  LocalWorkerGroup local_workers(spec, 0);
  local_workers.start(std::move(job), {}, std::make_shared<Checkpoint>());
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
  local_workers.kill(event_loop, Seconds(2));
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
