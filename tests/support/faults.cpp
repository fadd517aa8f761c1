#include "support/faults.h"

#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <deque>
#include <fstream>
#include <thread>

#include "apps/worker/work.h"
#include "base/text.h"
#include "core/job/worker_env.h"

namespace abreast::engine::testing {
namespace {

struct Fault {
  std::map<std::string, std::string> words;
  std::atomic<int64_t> passed = 0;

  std::string word(const std::string& key, const std::string& otherwise = "") const {
    return words.contains(key) ? words.at(key) : otherwise;
  }
};

std::deque<Fault>& faults() {
  static std::deque<Fault> all;
  return all;
}

std::atomic<const char*> route = "";
Worker* this_worker = nullptr;
const pid_t supervisor = getppid();  // asked later, it could name whoever adopts orphans

[[noreturn]] void hang() {
  while (true) pause();
}

bool strikes(Fault& fault, std::string_view point) {
  if (fault.word("at") != point || fault.word("route", route.load()) != route.load()) return false;
  const int64_t index = fault.passed++ - std::stoll(fault.word("after", "0"));
  if (index < 0 || index >= std::stoll(fault.word("times", "1"))) return false;
  if (const std::string flag = fault.word("once"); !flag.empty()) {
    if (!Descriptor(open(flag.c_str(), O_CREAT | O_EXCL | O_WRONLY, 0600)).is_open()) return false;
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now().time_since_epoch();
  std::ofstream(fault.word("log"), std::ios::app)
      << fmt::format("{} {}\n", route.load(), time.count());
  return true;
}

// Does what needs no tensor, and returns what is left for the caller to do.
std::string reach(std::string_view point) {
  for (Fault& fault : faults()) {
    if (!strikes(fault, point)) continue;
    std::string action = fault.word("do");
    if (action == "kill") raise(SIGKILL);
    if (action == "stop") raise(SIGSTOP);
    if (action == "crash") raise(SIGSEGV);
    if (action == "hang") hang();
    if (action == "terminate") kill(supervisor, SIGTERM);
    if (action.starts_with("sleep:")) {
      std::this_thread::sleep_for(std::chrono::duration<double>(std::stod(action.substr(6))));
    }
    return action;
  }
  return "";
}

void go_astray(const std::string& action) {
  if (action.empty()) return;
  Communicator& everyone = this_worker->connect(this_worker->everyone());
  try {
    if (action == "broadcast") everyone.broadcast(at::zeros({3}), 0).wait();
    if (action == "resize") everyone.all_reduce(at::zeros({3})).wait();
  } catch (const LinkError& error) {  // LibTorch would swallow it here
    this_worker->send(
        Failed{.failure = Failure::device, .message = error.what(), .caused_by_peer = true});
    hang();
  }
  if (action != "leave") return;
  this_worker->send(Finished{});
  hang();
}

std::unique_ptr<at::ObserverContext> before_operation(const at::RecordFunction& operation) {
  const std::string_view name = operation.name();
  const bool is_main = gettid() == getpid();
  if (is_main && name == "aten::addmm") go_astray(reach("compute"));  // a small Dense, forward
  if (!is_main && name == "aten::empty") reach("input");
  return nullptr;
}

class FaultyCommunicator final : public Communicator {
 public:
  explicit FaultyCommunicator(std::unique_ptr<Communicator> group)
      : Communicator(group->rank(), group->size()), group_(std::move(group)) {}

  void confirm() override { group_->confirm(); }
  int64_t buffer_bytes() const override { return group_->buffer_bytes(); }
  Claims* claims() override { return group_->claims(); }

 private:
  static Work spoil(const std::string& action, Work pending, const at::Tensor& tensor) {
    if (action != "corrupt" && action != "hang-after") return pending;
    pending.wait();
    if (action == "hang-after") hang();
    tensor.view(-1)[tensor.numel() / 2].add_(1);
    return {};
  }

  Work start_all_reduce(const at::Tensor& tensor) override {
    const std::string action = reach("all_reduce");
    return spoil(action, group_->all_reduce(tensor), tensor);
  }
  Work start_reduce_scatter(const at::Tensor& tensor) override {
    return group_->reduce_scatter(tensor);
  }
  Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) override {
    return group_->all_gather(mine, all);
  }
  Work start_broadcast(const at::Tensor& tensor, int root) override {
    return group_->broadcast(tensor, root);
  }
  Work start_exchange(const std::vector<Transfer>& sends,
                      const std::vector<Transfer>& receives) override {
    const std::string action = reach("exchange");
    return spoil(action, group_->exchange(sends, receives),
                 (receives.empty() ? sends : receives).front().tensor);
  }

  std::unique_ptr<Communicator> group_;
};

}  // namespace

void arm_faults() {
  const char* setting = std::getenv("TEST_FAULTS");
  if (setting == nullptr) return;
  const rlimit no_core_file{};
  setrlimit(RLIMIT_CORE, &no_core_file);
  const std::string id = std::to_string(WorkerEnv::from_environment().value().id);
  const std::string core = std::to_string(sched_getcpu());
  for (const std::string& text : split(setting, ';')) {
    Fault& fault = faults().emplace_back();
    for (const std::string& word : split(text, ' ')) {
      fault.words[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    }
    if (fault.word("worker", id) != id || fault.word("core", core) != core) faults().pop_back();
  }
  at::addGlobalCallback(at::RecordFunctionCallback(before_operation));
  reach("start");
}

void work_with_faults(const Job& job, Worker& worker) {
  this_worker = &worker;
  run_file_job(job, worker);
}

std::unique_ptr<Communicator> connect_with_faults(Transport transport, const Rendezvous& rendezvous,
                                                  const Membership& member) {
  route = transport == Transport::gloo ? "gloo" : "shm";
  if (member.size > 1) reach("connect");
  return std::make_unique<FaultyCommunicator>(connect(transport, rendezvous, member));
}

}  // namespace abreast::engine::testing

// Takes the place of the C library's.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  struct stat file{};  // a staging file has a name, and a file of offloaded activations has none
  if (fstat(descriptor, &file) == 0 && file.st_nlink > 0) abreast::engine::testing::reach("write");
  return syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}
