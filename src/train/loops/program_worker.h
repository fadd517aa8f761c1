#pragma once

#include <array>

#include "runtime/executor/operation.h"
#include "runtime/sharding/partition.h"
#include "runtime/worker/worker_process.h"

namespace abreast::engine {

// The places at which the workers of a program check that they are in step.
enum class SyncPoint {
  step,
  whole_batch,
  backward,
  predict,
  gather,
  end_epoch,
  finish,
  load,
  weights
};

// A worker that is a user's own program. There is one in a process, and it lasts until the exit,
// which it reports.
class ProgramWorker {
 public:
  // Null unless a supervisor has started this process. The first call joins the job.
  static ProgramWorker* join();

  const Job& job() const { return process_.job(); }
  Worker& worker() { return process_.worker(); }

  // The user's code makes the workers' calls, and might make them differ. So before each they
  // compare what they are about to do, and `agreed` unless it is NaN. Returns each one's `own`
  // numbers.
  using Numbers = std::array<double, 3>;
  std::vector<Numbers> desync_check(SyncPoint point, const Numbers& own = {}, double agreed = 0);
  // The same, for a mesh or a pool to call before each of its collectives.
  std::function<void(std::optional<uint64_t> signature)> checker(SyncPoint point);

  // Every worker's tensor, on the device of this one's. They may differ in their first size.
  Tensors gather(const at::Tensor& tensor);

  // A batch of which the active workers hold these numbers of rows.
  sharding::PartitionPtr partition(std::span<const int64_t> shares);
  // One in which the first worker has the only row, and so counts whatever all of them know alike.
  sharding::PartitionPtr ranks();
  // Gives each worker its own of the root's byte tensors, in host memory. It is a collective.
  at::Tensor scatter(const Tensors& parts, int root);

  // A job has one model, so this throws the second time.
  void begin_training();
  // Only the leader's standard output shows.
  void follow_leader();
  void return_to_program() { worker().heartbeat.enter(Phase::user_code); }

  struct Result {
    std::string report;
    std::string weights;  // a path to them
  };
  // Once the leader has saved the trained weights into `file`, it returns there, and in no other
  // worker.
  Result conclude(Descriptor file);

  // The same, but only if the program then exits with status 0. It returns in every worker.
  void conclude_at_exit(Descriptor file);

  // Of the workers that one supervisor has started, the first in the plan writes the program's
  // files. It counts the desync checks that it has reached in the first 8 bytes of a file that they
  // all share, so that the others can tell when it has written all that it will until they come.
  bool writes_files();
  int shared_file() const { return shared_file_; }
  int64_t desync_checks() const { return desync_checks_; }

  // Only the leader returns, and is then alone.
  void dismiss_others();

  // A worker of fit() goes on from one attempt to the next: see WorkerProcess.
  WorkerProcess& process() { return process_; }
  void rejoin();

  [[noreturn]] void leave() { process_.finish(); }
  // With the exception that is being handled.
  [[noreturn]] void fail();

 private:
  explicit ProgramWorker(const WorkerEnv& env);
  void count_desync_check();
  [[noreturn]] static void exit_with(int status, ProgramWorker& program);

  WorkerProcess process_;
  Descriptor standard_output_;
  Descriptor weights_;
  std::shared_ptr<sharding::Mesh> mesh_;
  int shared_file_;
  int64_t desync_checks_ = 0;
  bool has_trained_ = false;
  bool concludes_at_exit_ = false;
};

}  // namespace abreast::engine
