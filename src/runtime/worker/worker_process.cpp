#include "runtime/worker/worker_process.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <future>

#include "base/text.h"
#include "runtime/device/backends.h"
#include "runtime/device/cuda.h"
#include "runtime/device/gpu_errors.h"
#include "runtime/memory/arena.h"
#include "runtime/worker/link_test.h"
#include "runtime/worker/threads.h"
#include "runtime/worker/watched_communicator.h"

namespace abreast::engine {
namespace {

constexpr const char* kCrowdedGpuHint =
    "other programs hold the card's memory, and `nvidia-smi` lists them. TensorFlow and JAX take "
    "nearly all of it, unless abreast is imported before they first compute. End them, or choose "
    "other --devices";

Failed describe_current_exception() {
  const auto out_of_memory = [](std::string message) {
    return Failed{.failure = Failure::memory,
                  .message = std::move(message),
                  .hint = "lower --batch-size, raise --memory-limit, or add devices"};
  };
  const auto from_text = [&](const char* message) {
    const std::optional<std::string> problem = gpu_memory_problem(message);
    return problem ? out_of_memory(*problem) : Failed{.message = message};
  };
  try {
    throw;
  } catch (const LinkError& error) {
    return {.failure = error.failure(), .message = error.what(), .caused_by_peer = true};
  } catch (const CorruptLink& error) {
    return {.failure = error.failure(), .message = error.what(), .other_end = error.other_end()};
  } catch (const OutOfMemory& error) {
    return out_of_memory(error.what());
  } catch (const Error& error) {
    return {.failure = error.failure(),
            .message = error.what(),
            .hint = error.hint(),
            .is_common = error.failure() != Failure::internal && error.failure() != Failure::user};
  } catch (const std::bad_alloc&) {
    return out_of_memory("out of memory");
  } catch (const c10::Error& error) {
    return from_text(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return from_text(error.what());
  }
}

// Large enough that a sender seldom waits, and small beside the least of the memory limits.
int64_t pipe_bytes(const Job& job) {
  int64_t bytes = Membership().pipe_bytes;
  for (const int64_t limit : job.devices.memory_limits) {
    if (limit > 0) bytes = std::min(bytes, limit / 128);
  }
  return round_up(std::max<int64_t>(bytes, 1 << 14), 64);
}

Membership membership(const Job& job, const Worker& worker, const Group& group) {
  const Topology& topology = job.attempt.topology;
  Membership member{rank_in(group, worker.id), static_cast<int>(group.size()), worker.device,
                    pipe_bytes(job)};
  if (!topology.spans_hosts()) return member;
  member.address = topology.hosts[topology.ranks[worker.id].host].address;
  for (const int id : group) member.hosts.push_back(topology.ranks[id].host);
  return member;
}

}  // namespace

WorkerProcess::WorkerProcess(const WorkerEnv& env, Connector connector)
    : heartbeat_(env.heartbeat),
      channel_(env.channel, heartbeat_),
      connector_(std::move(connector)) {
  if (!join(env.id, env.job)) rejoin();
}

bool WorkerProcess::join(int id, int job_file) try {
  job_ = decode_job(Mapping(job_file).bytes());
  if (job_.task == Task::survey_gpus) leave(survey_gpus());
  if (job_.task == Task::use_torchrun_store) {
    const auto& [store, key, value] = job_.store_request;
    leave(Entry{key, use_torchrun_store(store, key, value)});
  }
  if (job_.resumes()) checkpoint_ = open_input(job_.attempt.checkpoint_path);
  job_.files.checkpoint.descriptor = checkpoint_.get();
  if (!memory_) open_device(id);
  apply_backend_settings(job_.backends);
  make_worker(id);
  if (worker_->count > 1) pass_link_test();
  return true;
} catch (const std::exception&) {
  if (is_aborted()) return false;
  fail(job_.attempt.topology.has_gpus() ? kCrowdedGpuHint : "");
}

// Closing a transport may hang after an abort. The supervisor then replaces this process.
void WorkerProcess::rejoin() {
  for (bool has_joined = false; !has_joined;) {
    channel_.watch_backlog(nullptr);
    if (worker_) worker_->lift_memory_limit();
    worker_.reset();
    groups_.clear();
    host_groups_.clear();
    checkpoint_ = Descriptor();
    if (memory_) memory_->release_cache();
    if (memory_) memory_->reset_peak();
    heartbeat_.reset();
    has_paused_ = false;
    const auto [id, job_path] = std::get<Assignment>(channel_.ask(Idle{}).value());
    has_joined = join(id, open_input(job_path).get());
  }
  // The last plan may have given this worker all the cores.
  const Device& mine = job_.attempt.topology.ranks[worker_->id].device;
  if (!mine.is_gpu()) use_cores(mine.cores);
}

void WorkerProcess::open_device(int id) {
  const Device& mine = job_.attempt.topology.ranks[id].device;
  heartbeat_.enter(Phase::setting_up, "opening its device");
  install_cpu_allocator();
  // Gradients that fade through time reach the denormals, which some processors crawl through.
  at::Context::setFlushDenormal(true);
  at::set_num_threads(mine.is_gpu() ? 1 : static_cast<int>(mine.cores.size()));
  // Autograd sees one node at a time; handing each to another thread would cost more than it runs.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  if (mine.is_gpu()) {
    const StartingHelpers drivers;
    device_ = bind_gpu(0, mine.name());  // the supervisor has put this card first
  }
  memory_ = mine.is_gpu() ? make_gpu_memory(device_) : make_cpu_memory();
}

void WorkerProcess::make_worker(int id) {
  // NOLINTNEXTLINE(modernize-make-unique): a clock cannot be moved
  worker_.reset(new Worker{.id = id,
                           .count = static_cast<int>(job_.attempt.topology.ranks.size()),
                           .device = device_,
                           .memory = *memory_,
                           .heartbeat = heartbeat_,
                           .clock = ActivityClock(device_)});
  if (job_.task == Task::train)
    worker_->traced_steps = job_.training.traces ? kTracedSteps : kOutlinedSteps;
  worker_->active = worker_->everyone();
  for (const RankInfo& info : job_.attempt.topology.ranks) worker_->tasks.push_back(info.task);
  worker_->connect = std::bind_front(&WorkerProcess::communicator, this);
  worker_->connect_hosts = std::bind_front(&WorkerProcess::host_communicator, this);
  worker_->buffer_bytes = [this] {
    int64_t bytes = 0;
    for (const auto& [group, communicator] : groups_) bytes += communicator->buffer_bytes();
    return bytes;
  };
  worker_->send = [this](const WorkerMessage& message) { channel_.send(message); };
  worker_->ask = [this](const WorkerMessage& message) { return ask(message); };
  worker_->take_requests = [this] { return channel_.take_requests(); };
  if (!device_.is_cpu()) channel_.watch_backlog([this] { return worker_->clock.backlog(); });
}

std::unique_ptr<Communicator> WorkerProcess::open_group(const std::string& name, const Group& group,
                                                        Transport transport,
                                                        const Membership& member) {
  const auto open = [&] {
    const StartingHelpers transports;
    return connector_(transport, {channel_.store(), name, channel_.abort()}, member);
  };
  const bool mixes_devices = std::ranges::any_of(group, [&](int id) {
    return job_.attempt.topology.ranks[id].device.is_gpu() != device_.is_cuda();
  });
  return watched(open, name, group,
                 {heartbeat_, worker_->clock, [this] { on_interruption(); }, mixes_devices});
}

Communicator& WorkerProcess::communicator(const Group& group) {
  if (!groups_.contains(group)) {
    groups_.emplace(group, open_group(fmt::format("{}", group), group, job_.attempt.transport,
                                      membership(job_, *worker_, group)));
  }
  return *groups_.at(group);
}

// No link test has tried shared memory here, so only the children of one supervisor use it.
Communicator& WorkerProcess::host_communicator(const Group& group) {
  if (job_.attempt.transport != Transport::nccl) return communicator(group);
  if (!host_groups_.contains(group)) {
    Membership member = membership(job_, *worker_, group);
    member.device = c10::kCPU;
    member.hosts.clear();
    for (const int id : group) member.hosts.push_back(worker_->tasks[id]);
    host_groups_.emplace(group, open_group(fmt::format("hosts of {}", group), group,
                                           Transport::shared_memory, member));
  }
  return *host_groups_.at(group);
}

SupervisorMessage WorkerProcess::ask(const WorkerMessage& message) {
  if (std::optional<SupervisorMessage> answer = channel_.ask(message, channel_.abort()))
    return std::move(*answer);
  pause_for_rescue();
  throw Aborted();
}

// The supervisor answers once all workers are ready, and it has noted the attempt on disk.
void WorkerProcess::pass_link_test() {
  const CommCall meeting{.kind = CommCall::Kind::connect};
  heartbeat_.enter({.phase = Phase::communication, .call = meeting});
  ask(Ready{});
  heartbeat_.enter(Phase::setting_up, "testing its links");
  const int64_t free_before = memory_->available_bytes();
  const LinksPassed passed =
      test_links(*worker_, job_.attempt.topology.has_gpus() ? 1 << 20 : 1 << 16);
  if (worker_->id == 0) channel_.send(passed);
  memory_->release_cache();
  memory_->reset_peak();
  if (job_.attempt.transport == Transport::nccl)
    worker_->communicator_bytes = std::max<int64_t>(0, free_before - memory_->available_bytes());
}

Failed WorkerProcess::describe_failure() const {
  Failed failed = describe_current_exception();
  if (worker_)
    std::tie(failed.step, failed.planned_bytes) = std::pair(worker_->step, worker_->planned_bytes);
  return failed;
}

// A transport's error is nearly always a peer's fault, so this worker stays to be of help.
void WorkerProcess::on_interruption() {
  if (!is_aborted()) channel_.send(describe_failure());
  unlocked([&] { channel_.wait_for_abort(); });
  pause_for_rescue();
}

void WorkerProcess::pause_for_rescue() {
  if (std::exchange(has_paused_, true)) return;
  Rescuer* rescuer = worker_->rescuer;
  const Paused paused{rescuer != nullptr ? rescuer->offer() : std::nullopt};
  const auto [path] = std::get<StagingFile>(channel_.ask(paused).value());
  if (path.empty()) return;
  // A new thread has none of the modes that the step has set, such as autocast.
  const auto rescue = [&, &path = path] {
    rescuer->rescue(Descriptor(check_system(open(path.c_str(), O_RDWR | O_CLOEXEC), "open")).get());
  };
  Saved saved;
  try {
    worker_->lift_memory_limit();
    if (!device_.is_cpu()) record_event(device_).synchronize();
    unlocked([&] { std::async(std::launch::async, rescue).get(); });
  } catch (const std::exception&) {
    saved.problem = describe_current_exception().message;
  }
  channel_.send(saved);
}

void WorkerProcess::finish_attempt() {
  std::fflush(nullptr);
  channel_.send(Finished{});
  channel_.wait_for_abort();
}

void WorkerProcess::fail(const std::string& memory_hint) {
  Failed failed = describe_failure();
  if (failed.failure == Failure::memory && !memory_hint.empty()) failed.hint = memory_hint;
  leave(failed);
}

// Sends the worker's last message, and waits for the supervisor to end the attempt. Closing a
// transport in good order could hang on peers that are in a collective, or cut off one that is
// about to leave it.
void WorkerProcess::leave(const WorkerMessage& last_message) {
  std::fflush(nullptr);
  channel_.send(last_message);
  channel_.wait_for_abort();
  _exit(0);
}

int run_worker(const WorkerParts& parts) {
  const std::optional<WorkerEnv> env = WorkerEnv::from_environment();
  if (!env) {
    std::fputs("error: this is the worker that `abreast` starts for each device\n", stderr);
    return static_cast<int>(Failure::input);
  }
  WorkerProcess process(*env, parts.connector);
  for (;; process.rejoin()) {
    try {
      parts.work(process.job(), process.worker());
      process.finish_attempt();
    } catch (const std::exception&) {
      if (!process.is_aborted()) process.fail();
    }
  }
}

}  // namespace abreast::engine
