#pragma once

#include <functional>
#include <optional>
#include <string>

#include "runtime/profiler/rebalancing.h"
#include "runtime/profiler/throughput_meter.h"
#include "runtime/sharding/work_meter.h"
#include "train/checkpoint/live_state.h"
#include "train/loss/metric_accumulator.h"
#include "train/trainer/planning.h"
#include "train/trainer/step.h"

namespace abreast::engine {

// One worker's run of a model. It owns start-up, resuming, the step, rebalancing, checkpoints and
// the result. The loops in train/loops only decide when each of these happens:
//
//   trainer.plan(parallelism);
//   if (!trainer.announce()) return;
//   trainer.start();
//   for (each epoch) {
//     trainer.begin_epoch(title, steps);
//     for (each batch) {
//       trainer.begin_step();
//       trainer.train_step(shape, fetch);
//       trainer.end_step(size);
//       if (!trainer.serve_requests()) return;
//       trainer.report_step(size);
//     }
//     trainer.record_epoch(number, trainer.metrics().scores());
//     trainer.reset_metrics();
//   }
//   trainer.save_result();
//
// Every worker of the plan makes the same calls in the same order.
class Trainer {
 public:
  // `example_labels` are needed only for a loss that is the user's function.
  Trainer(const Job& job, Worker& worker, ModelSpec spec, Tensors example_labels);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  // A program that runs the model itself can only have replicas.
  enum class Parallelism { any, data_only };
  // The caller may add to the report until it calls announce().
  PlanReport& plan(Parallelism parallelism);
  // Announces the plan under a headline that ends in `details`. Returns false if this worker has
  // no part in the plan.
  bool announce(const std::string& details = "");
  // Loads the first weights, or resumes from the job's checkpoint.
  void start();

  // `steps` are the epoch's place in the run, and are empty if its length is not known.
  void begin_epoch(std::string title, Range steps);
  // The time since the last step is left out of the epoch's, as that of a validation must be.
  void restart_clock();
  void record_epoch(int64_t number, const Scores& scores);
  void reset_metrics();
  // Whether any loss has been added since then.
  bool has_metrics() const { return has_metrics_; }

  void begin_step();
  // Both add the batch's sums to the epoch's metrics. The first returns them too.
  at::Tensor train_step(BatchShape shape, const FetchSlice& fetch);
  void evaluate_step(BatchShape shape, const FetchSlice& fetch);
  // A program that makes the update itself gives its losses here: see MetricAccumulator. Before the
  // update it commits the step, and after it has the weights checked if a loss was not finite.
  void add_loss(const at::Tensor& value, const at::Tensor& count, int64_t samples);
  void check_skipped_losses();
  void commit_step();
  // Returns whether the devices' shares have changed. With `marks` it calls mark_step().
  bool end_step(int64_t size, bool marks = true);
  // After a fault, training goes on from here if the plan has replicas that can see to that.
  void mark_step();
  // Times the step, and sends the progress if that is due or the loop ends here.
  void report_step(int64_t size, bool is_last = false);
  // If the epoch ends here, its length is the steps taken, whatever was expected.
  void report_progress(bool ends_epoch = false);
  // Waits for the metrics that are still on the device. Throws if a loss was not finite.
  void sync_metrics();
  // The same, and the time until the next step counts as neither computing nor waiting.
  void pause();

  // Takes requests that all workers have agreed on.
  void add_requests(Requests requests);
  bool is_checkpoint_due() const;
  // Saves a checkpoint if one is due. Returns false if the job has been asked to stop.
  bool serve_requests();
  // Does nothing if this step has a checkpoint already.
  void save_checkpoint();
  // Is called before each checkpoint, and returns what the loop wants saved in it.
  void on_checkpoint(std::function<ByteTensors()> hook) { checkpoint_hook_ = std::move(hook); }
  // Returns the file of trained weights, which is open in the leader alone.
  Descriptor save_result();

  // Throws if the replicas have drifted apart. It looks only once at each step, unless it is told
  // that the user's code has run since.
  void check_replicas();
  void forget_replica_check() { checked_step_ = -1; }

  const Job& job() const { return job_; }
  Worker& worker() const { return worker_; }
  const ModelSpec& spec() const { return spec_; }
  Objective* objective() { return objective_ ? &*objective_ : nullptr; }
  // The rest are there once the trainer has started.
  ModelPart& model() { return *model_; }
  StepRunner& runner() { return *runner_; }
  Optimizer& optimizer() { return *optimizer_; }
  BestWeights* best_weights() { return best_ ? &*best_ : nullptr; }
  // It is null if the plan has no such replicas.
  LiveState* live_state() { return live_state_ ? &*live_state_ : nullptr; }
  MonitorState& monitor() { return monitor_; }
  ThroughputMeter& meter() { return meter_; }
  const MetricAccumulator& metrics() const { return metrics_; }
  const std::string& epoch_title() const { return epoch_title_; }
  Range epoch_steps() const { return epoch_steps_; }
  // It depends on the seed and the step's number, and never on the worker.
  RandomKey step_random() const;
  // Whether each task has a script of its own, which has built a model and waits for the result.
  bool spans_scripts() const;

 private:
  void resume();
  void check_loss();
  void wait_for_collectives();
  PlanReport::Redundancy redundancy() const;
  int64_t state_bytes() const;
  Position position() const;
  bool is_counted_checkpoint_due() const;
  void write_checkpoint(bool is_optional);

  const Job& job_;
  Worker& worker_;
  ModelSpec spec_;
  std::optional<Objective> objective_;
  std::optional<PlanResult> plan_;
  std::optional<ModelPart> model_;
  std::optional<StepRunner> runner_;
  std::optional<Optimizer> optimizer_;
  std::optional<BestWeights> best_;
  std::optional<Rebalancing> rebalancing_;
  std::optional<LiveState> live_state_;
  StepMark mark_;  // has what is the same in all marks
  MonitorState monitor_;

  MetricAccumulator metrics_;
  bool has_metrics_ = false;
  ThroughputMeter meter_;
  Division division_;
  std::optional<sharding::WorkMeter> work_meter_;
  std::string epoch_title_ = "epoch 1";
  Range epoch_steps_;
  double epoch_seconds_;
  ThroughputMeter::Time counted_until_;  // for the epoch's time
  ThroughputMeter::Time timed_until_;    // for the steps' time

  Requests requests_;
  std::function<ByteTensors()> checkpoint_hook_;
  int64_t saved_step_;
  int64_t checked_step_ = -1;
};

}  // namespace abreast::engine
