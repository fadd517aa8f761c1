#pragma once

#include "modules/own_function.h"
#include "program/program_worker.h"
#include "worker/origin.h"
#include "worker/pace.h"
#include "worker/planning.h"
#include "worker/rebalancing.h"
#include "worker/tally.h"

namespace abreast {

// Training whose steps a program drives. The engine plans it, and keeps its checkpoints and its
// report.
class CustomLoop {
 public:
  using Loss = decltype(OwnScore::measure);

  struct Setup {
    OwnModel model;
    std::shared_ptr<const OwnOptimizer> optimizer;
    double learning_rate = 0;
    int64_t batch_size = 0;
    // To plan by. Without a loss, the program runs the model itself, as replicas.
    Loss loss;
    Tensors example_labels;
    std::function<void()> before_saving;  // a checkpoint, in every worker; may be empty
  };

  // It returns only in those workers that have a part in the plan.
  CustomLoop(ProgramWorker& program, Setup setup);

  // What the last checkpoint has of the own optimizer's state that belongs to no parameter.
  static std::string stored_rest(const Job& job);

  // Every worker gives the whole of the same batch, and gets its loss. A checkpoint that is due is
  // taken first, if `may_save`.
  at::Tensor step(Loss loss, const Portion& batch, bool may_save);
  // For a program whose own state is saved too, before it takes a batch: what it does between that
  // and the step would be done twice after a checkpoint in the step.
  void save_if_due();
  // Every worker gets the outputs for the whole batch.
  Tensors predict(const Tensors& inputs);
  void set_learning_rate(double rate) { optimizer_->set_learning_rate(rate); }

  // For the progress that is shown, and the history. `steps` is 0 if it is not known.
  void begin_epoch(int64_t epoch, int64_t steps_taken, int64_t steps);
  void end_epoch();
  ProgramWorker::Result finish();
  // For a program that is on its way out, with a status that is not known yet.
  void finish_if_exit_is_clean(bool with_checkpoint);

  // The parts of a step that is the program's own. `mark` must be the same in every worker.
  void begin_step(double mark, bool may_save);
  void add_loss(const at::Tensor& sums);
  void end_step(int64_t size);

  ProgramWorker& program() const { return program_; }
  ModelPart& model() { return *model_; }

 private:
  void refuse_unused_options(bool is_free_form) const;
  void compare_replicas();
  bool is_save_due() const;
  void save();
  void save_and_obey_stop();
  Descriptor save_result(bool with_checkpoint);
  double epoch_seconds() const { return earlier_seconds_ + Pace::seconds_since(epoch_began_); }

  ProgramWorker& program_;
  Worker& worker_;
  Job job_;
  Loss loss_;
  std::function<void()> before_saving_;
  std::unique_ptr<Origin> origin_;
  std::optional<Objective> objective_;
  std::optional<Decision> decision_;
  std::optional<ModelPart> model_;
  std::optional<Optimizer> optimizer_;
  std::optional<Rebalancing> rebalancing_;

  Pace pace_;
  Tally tally_;
  Requests requests_;
  int64_t saved_step_ = 0;
  int64_t compared_step_ = -1;
  int64_t epoch_ = 1;
  Range epoch_steps_;
  bool has_stepped_ = false;  // in this epoch
  double earlier_seconds_ = 0;
  Pace::Time epoch_began_ = Pace::now();
  Pace::Time last_step_ = Pace::now();
};

// After a backward pass: the parameters that this worker holds, and that no worker has used. An
// optimizer must pass over those. All workers call it, and it clears `used`.
std::vector<ParameterId> unused_parameters(Worker& worker, UsedParameters& used);

// The same for batches that are the same, and seldom for others.
double fingerprint(const at::Tensor& batch);

}  // namespace abreast
