#include "train/loops/program_worker.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <future>

#include <abreast/arguments.h>
#include "runtime/device/gpu_errors.h"
#include "train/modules/operators.h"

namespace abreast::engine {
namespace {

constexpr std::string_view kWholeBatchHint =
    "a batch lies on all the workers, so all of them must run any code that reads it, or what is "
    "computed from it. Leave out tests of the rank: only the first worker's output and files show";

constexpr std::string_view kWeightsHint =
    "the model's weights are sharded over the workers, so all of them must run any code that reads "
    "or saves those. Leave out tests of the rank: only the first worker's output and files show";

std::string hint_for(double first, double second) {
  const auto is_at = [&](SyncPoint point) {
    return first == static_cast<double>(point) || second == static_cast<double>(point);
  };
  if (is_at(SyncPoint::weights)) return std::string(kWeightsHint);
  if (is_at(SyncPoint::whole_batch)) return std::string(kWholeBatchHint);
  return "every worker must take the same steps and call the same collectives; to stop early, "
         "agree on it with all_reduce";
}

std::string describe(const std::vector<double>& row) {
  constexpr std::array kDoings{
      "is beginning the step after",    "is computing on the whole batch at",
      "is at the backward pass of",     "is predicting after",
      "is in a collective after",       "has left the loop after",
      "has finished training after",    "is loading a batch after",
      "is gathering sharded weights at"};
  return fmt::format("{} step {}", kDoings.at(static_cast<size_t>(row[0])), row[1]);
}

Error disagreement(SyncPoint point, const std::string& first, const std::string& second) {
  if (point == SyncPoint::whole_batch) {
    return Error(Failure::user, "{} and {} are computing different things from the batch", first,
                 second)
        .with_hint(std::string(kWholeBatchHint));
  }
  if (point == SyncPoint::weights) {
    return Error(Failure::user, "{} and {} are reading different weights", first, second)
        .with_hint(std::string(kWeightsHint));
  }
  if (point == SyncPoint::gather)
    return {Failure::user, "{} and {} gave a collective tensors of different types or shapes",
            first, second};
  return Error(Failure::user, "{} and {} have different batches", first, second)
      .with_hint(
          "every worker must go through the same batches in the same order: do not seed the "
          "shuffle by rank or by time, and leave the loop in all workers or in none");
}

// A worker leaves SIGTERM to its supervisor. Were it to go on ignoring that signal, its children
// would too, and a pool of processes could not end them. A handler is not inherited through exec.
void let_children_be_terminated() {
  struct sigaction action = {};
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  // One that comes just after a fork must wait until the child has lost the handler.
  static thread_local sigset_t earlier;
  const auto block = [] {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &set, &earlier);
  };
  constexpr auto kUnblock = [] { pthread_sigmask(SIG_SETMASK, &earlier, nullptr); };
  pthread_atfork(block, kUnblock, [] {
    std::signal(SIGTERM, SIG_DFL);
    pthread_sigmask(SIG_SETMASK, &earlier, nullptr);
  });
}

}  // namespace

ProgramWorker::ProgramWorker(const WorkerEnv& env)
    : process_(env),
      standard_output_(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)),
      shared_file_(env.shared) {}

ProgramWorker* ProgramWorker::join() {
  static ProgramWorker* const instance = []() -> ProgramWorker* {
    const std::optional<WorkerEnv> env = WorkerEnv::from_environment();
    if (!env) return nullptr;
    // What the program starts is no worker.
    unsetenv(WorkerEnv::kVariable);
    for (const int descriptor : {env->job, env->channel, env->heartbeat, env->shared})
      fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    let_children_be_terminated();
    auto* program = new ProgramWorker(*env);
    take_over_operators();
    at::manual_seed(program->job().training.seed);  // so that all build the same model
    program->follow_leader();
    program->return_to_program();
    static const pid_t process = getpid();
    const auto at_exit = [](int status, void* self) {
      if (getpid() == process) exit_with(status, *static_cast<ProgramWorker*>(self));
    };
    on_exit(at_exit, program);
    std::set_terminate([] {
      if (std::current_exception() && getpid() == process) join()->fail();
      std::abort();
    });
    return program;
  }();
  return instance;
}

void ProgramWorker::rejoin() {
  mesh_.reset();
  process_.rejoin();
  follow_leader();
  return_to_program();
}

void ProgramWorker::exit_with(int status, ProgramWorker& program) {
  try {
    if (status != 0) throw Error(Failure::user, "the program exited with status {}", status);
    // By now this thread's own variables are destroyed, and LibTorch keeps its streams among them.
    if (program.worker().active.size() > 1)
      std::async(std::launch::async, [&] { program.desync_check(SyncPoint::finish); }).get();
    if (Worker& self = program.worker(); program.concludes_at_exit_ && self.id == self.leader)
      self.ask(CallbackRequest{.kind = CallbackRequest::Kind::result});
  } catch (const std::exception&) {
    program.fail();
  }
  program.leave();
}

// What is not the engine's, nor a device's, is the user's.
void ProgramWorker::fail() {
  try {
    throw;
  } catch (const BadInput& error) {
    try {
      throw bad_input("{}", error.what()).with_hint(error.hint());
    } catch (const Error&) {
      process_.fail();
    }
  } catch (const std::exception& error) {
    const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
    if (dynamic_cast<const Error*>(&error) != nullptr ||
        dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
        dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
        dynamic_cast<const c10::AcceleratorError*>(&error) != nullptr ||
        gpu_memory_problem(error.what())) {
      process_.fail();
    }
    try {
      throw Error(Failure::user, "{}",
                  torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
    } catch (const Error&) {
      process_.fail();
    }
  }
}

std::vector<ProgramWorker::Numbers> ProgramWorker::desync_check(SyncPoint point, const Numbers& own,
                                                                double agreed) {
  const Worker& self = worker();
  count_desync_check();
  const auto rows = self.gather_on_host(
      self.active,
      {static_cast<double>(point), static_cast<double>(self.step), agreed, own[0], own[1], own[2]});
  const auto name = [&](size_t rank) { return job().attempt.topology.names()[self.active[rank]]; };
  std::vector<Numbers> all;
  for (const std::vector<double>& row : rows) {
    const std::vector<double>& first = rows.front();
    const bool is_apart = row[0] != first[0] || row[1] != first[1];
    if (is_apart) {
      throw Error(Failure::user, "{} {}, while {} {}", name(0), describe(first), name(all.size()),
                  describe(row))
          .with_hint(hint_for(row[0], first[0]));
    }
    if (std::islessgreater(row[2], first[2])) throw disagreement(point, name(0), name(all.size()));
    all.push_back({row[3], row[4], row[5]});
  }
  return all;
}

std::function<void(std::optional<uint64_t>)> ProgramWorker::checker(SyncPoint point) {
  return [this, point](std::optional<uint64_t> signature) {
    if (signature && worker().active.size() > 1) {
      desync_check(point, {}, RandomKey(*signature).uniform(0));
    } else {
      count_desync_check();
    }
  };
}

Tensors ProgramWorker::gather(const at::Tensor& tensor) {
  Worker& self = worker();
  const at::Tensor mine =
      tensor.detach().reshape(tensor.dim() == 0 ? at::IntArrayRef{1}.vec() : tensor.sizes().vec());
  const std::string kind = fmt::format("{} {} {}", c10::toString(mine.scalar_type()), tensor.dim(),
                                       format_shape(mine.sizes().slice(1).vec()));
  const std::vector<Numbers> rows = desync_check(
      SyncPoint::gather, {static_cast<double>(mine.size(0))}, RandomKey(0).with(kind).uniform(0));
  Shape shape = mine.sizes().vec();
  shape[0] = std::llround(std::ranges::max(rows)[0]);
  const at::Tensor padded = mine.new_zeros(shape, mine.options().device(self.device));
  padded.narrow(0, 0, mine.size(0)).copy_(mine);
  const at::Tensor all = padded.new_empty(batched(std::ssize(rows), shape));
  if (padded.numel() > 0)
    self.connect(self.active)
        .all_gather(padded.view(-1).view(at::kByte), all.view(-1).view(at::kByte))
        .wait();
  Tensors parts;
  for (const Numbers& row : rows) {
    const at::Tensor part =
        all[std::ssize(parts)].narrow(0, 0, std::llround(row[0])).to(tensor.device());
    parts.push_back(tensor.dim() == 0 ? part[0] : part);
  }
  return parts;
}

sharding::PartitionPtr ProgramWorker::partition(std::span<const int64_t> shares) {
  Worker& self = worker();
  Communicator& group = self.connect(self.active);
  if (std::ssize(shares) != group.size())
    throw internal_error("a batch needs a share for each worker");
  if (!mesh_ || mesh_->group != &group) {
    if (mesh_) mesh_->has_ended = true;
    mesh_ = std::make_shared<sharding::Mesh>(
        sharding::Mesh{.group = &group,
                       .rank = group.rank(),
                       .device = self.device,
                       .has_local_batch_norm = job().devices.batch_norm == BatchNorm::local,
                       .before_collective = checker(SyncPoint::whole_batch)});
  }
  return std::make_shared<sharding::Partition>(mesh_, sharding::ranges_of(shares));
}

sharding::PartitionPtr ProgramWorker::ranks() {
  std::vector<int64_t> shares(worker().active.size());
  shares.front() = 1;
  return partition(shares);
}

at::Tensor ProgramWorker::scatter(const Tensors& parts, int root) {
  Worker& self = worker();
  Communicator& group = self.connect_hosts(self.active);
  desync_check(SyncPoint::load, {}, root);
  std::vector<double> sizes(group.size());
  std::ranges::transform(parts, sizes.begin(), [](const at::Tensor& part) { return part.numel(); });
  const int64_t size = std::llround(self.gather_on_host(self.active, sizes)[root][group.rank()]);
  if (group.rank() != root) {
    const at::Tensor mine =
        at::empty({size}, at::TensorOptions(at::kByte).pinned_memory(self.device.is_cuda()));
    if (size > 0) group.exchange({}, {{root, mine}}).wait();
    return mine;
  }
  std::vector<Transfer> sends;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank != root && parts[rank].numel() > 0) sends.push_back({rank, parts[rank]});
  }
  group.exchange(sends, {}).wait();
  return parts[root];
}

void ProgramWorker::begin_training() {
  if (std::exchange(has_trained_, true))
    throw bad_input("a program that is its own worker can train or predict only once");
  count_desync_check();  // planning comes next, and waits for all workers as one does
}

bool ProgramWorker::writes_files() {
  const Worker& self = worker();
  const auto task_of = [&](int id) { return job().attempt.topology.ranks[id].task; };
  const auto first = std::ranges::find(self.active, task_of(self.id), task_of);
  return first != self.active.end() && *first == self.id;
}

void ProgramWorker::count_desync_check() {
  ++desync_checks_;
  if (worker().active.size() == 1 || !writes_files()) return;
  write_at(shared_file_, 0, {reinterpret_cast<const char*>(&desync_checks_), sizeof desync_checks_},
           "the workers' shared file");
}

void ProgramWorker::conclude_at_exit(Descriptor file) {
  weights_ = std::move(file);
  concludes_at_exit_ = true;
  return_to_program();
}

void ProgramWorker::follow_leader() {
  std::fflush(stdout);
  const bool is_leader = worker().id == worker().leader;
  const Descriptor nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
  dup2(is_leader ? standard_output_.get() : nowhere.get(), STDOUT_FILENO);
}

void ProgramWorker::dismiss_others() {
  Worker& self = worker();
  if (self.id != self.leader) leave();
  follow_leader();
  if (mesh_) mesh_->has_ended = true;
  self.active = {self.id};
  self.lift_memory_limit();
  return_to_program();
}

ProgramWorker::Result ProgramWorker::conclude(Descriptor file) {
  dismiss_others();
  weights_ = std::move(file);
  const CallbackReply reply =
      std::get<CallbackReply>(worker().ask(CallbackRequest{.kind = CallbackRequest::Kind::result}));
  return_to_program();
  return {reply.report, descriptor_path(weights_.get())};
}

}  // namespace abreast::engine
