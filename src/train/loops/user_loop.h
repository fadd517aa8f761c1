#pragma once

#include "train/loops/program_worker.h"
#include "train/modules/user_function.h"
#include "train/trainer/trainer.h"

namespace abreast::engine {

// Training whose steps a program drives. The user's code runs between these calls, so each of them
// first checks that all workers have come to the same one.
class UserLoop {
 public:
  using Loss = decltype(UserMetric::measure);
  struct Setup {
    // A front end makes the model, with the loss that it is given.
    std::function<ModelSpec(const Job&, const UserMetric& loss)> make_model;
    int64_t batch_size = 0;
    // These two are to plan by. Without a loss, the program runs the model itself: see ManualStep.
    Loss loss;
    bool takes_plain_tensors = false;  // see UserMetric
    Tensors example_labels;
    std::function<void()> before_saving;  // a checkpoint, in every worker; may be empty
    Rewinder rewinder;                    // with it, the program calls Trainer::mark_step()
  };

  // It returns only in those workers that have a part in the plan.
  UserLoop(ProgramWorker& program, Setup setup);

  // The part of a user's optimizer's state in the job's checkpoint that belongs to no parameter.
  static std::string stored_rest(const Job& job);

  // Every worker gives the whole of the same batch, and gets its loss. A checkpoint that is due is
  // taken first, if `may_save`.
  at::Tensor step(Loss loss, const Batch& batch, bool may_save);
  // A program whose own state is saved too calls this before it takes a batch. Otherwise, what it
  // does between that and the step would be done twice after resuming.
  void save_if_due();
  // Every worker gets the outputs for the whole batch.
  Tensors predict(const Tensors& inputs);

  // These mark the epochs for the progress line and the history. `steps` is 0 if it is not known.
  void begin_epoch(int64_t epoch, int64_t steps_taken, int64_t steps);
  void end_epoch();

  ProgramWorker::Result finish();
  // For a program that is on its way out, with a status that is not known yet.
  void finish_if_exit_is_clean(bool with_checkpoint);

  // The two ends of any step. `fingerprint` is the batch's, and must be the same in every worker.
  void begin_step(double fingerprint, bool may_save);
  void end_step(int64_t size, bool marks);

  ProgramWorker& program() const { return program_; }
  Trainer& trainer() { return *trainer_; }

 private:
  Descriptor save_result(bool with_checkpoint);

  ProgramWorker& program_;
  Worker& worker_;
  Job job_;
  Loss loss_;
  std::optional<Trainer> trainer_;
  int64_t epoch_ = 1;
};

// After a backward pass, this finds the parameters that this worker holds and that no worker has
// used, which an optimizer must pass over. All workers call it, and it clears `used`.
std::vector<ParameterId> unused_parameters(Worker& worker, UsedParameters& used);

// It is the same for batches that are the same, and seldom for others. Reading a batch on a GPU
// makes the host wait, so that is done only at the steps at which the replicas are compared. At the
// others it is NaN, which disagrees with nothing.
double fingerprint(const at::Tensor& batch, int64_t step = 0);

}  // namespace abreast::engine
