#pragma once

#include <array>

#include "model/operation.h"
#include "worker/worker_process.h"

namespace abreast {

// A worker that is a user's own program. There is one in a process, and it lasts until the exit,
// which it reports.
class ProgramWorker {
 public:
  // Null unless a supervisor has started this process. The first call joins the job.
  static ProgramWorker* join();

  const Job& job() const { return process_.job(); }
  Worker& worker() { return process_.worker(); }

  // The user's code makes the workers' calls, and might make them differ. So before each they
  // compare what they are about to do, and `agreed`. Returns each one's `own` numbers.
  enum class Errand { step, normalize, backward, predict, gather, end_epoch, finish };
  using Numbers = std::array<double, 3>;
  std::vector<Numbers> roll_call(Errand errand, const Numbers& own = {}, double agreed = 0);

  // Every worker's tensor, on the device of this one's. They may differ in their first size.
  Tensors gather(const at::Tensor& tensor);

  // A job has one model, so this throws the second time.
  void begin_training();
  // Only the lead's standard output shows.
  void follow_lead();
  void return_to_program() { worker().journal.enter(Phase::own_code); }

  struct Result {
    std::string report;
    std::string weights;  // a path to them
  };
  // Once the lead has saved the trained weights into `file`, it returns there, and in no other
  // worker.
  Result conclude(Descriptor file);

  // The same, but only if the program then exits with status 0. It returns in every worker.
  void conclude_at_exit(Descriptor file);

  // Of the workers that one supervisor has started, the first in the team writes the program's
  // files. It counts the roll calls that it has reached in the first 8 bytes of a file that they
  // all share, so that the others can tell when it has written all that it will until they come.
  bool writes_files();
  int shared_file() const { return shared_file_; }
  int64_t roll_calls() const { return roll_calls_; }

  // Only the lead returns, and is then alone.
  void dismiss_others();

  [[noreturn]] void leave() { process_.finish(); }
  // With the exception that is being handled.
  [[noreturn]] void fail();
  void set_memory_hint(std::string hint) { memory_hint_ = std::move(hint); }

 private:
  explicit ProgramWorker(const Ticket& ticket);
  void count_roll_call();
  [[noreturn]] static void exit_with(int status, ProgramWorker& program);

  WorkerProcess process_;
  Descriptor standard_output_;
  Descriptor weights_;
  std::string memory_hint_;
  int shared_file_;
  int64_t roll_calls_ = 0;
  bool has_trained_ = false;
  bool concludes_at_exit_ = false;
};

}  // namespace abreast
