#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "data/loader.h"
#include "model/optimizer.h"
#include "plan/schedule.h"
#include "worker/layerwise.h"
#include "worker/mailbox.h"
#include "worker/stage_run.h"

namespace abreast {

// The communicator of some devices. The first call for them makes it, with all of them together.
using Connect = std::function<Communicator&(const Group&)>;

// Runs one worker's schedule. Under every plan, a training step is:
//
//   executor.begin(step, inputs);
//   while (auto part = executor.forward()) executor.backward(gradients_of_the_loss(*part));
//   executor.reduce();
//   executor.update(optimizer);
//
// and inference is the same without the last three calls. Every worker of the plan makes them.
class Executor {
 public:
  // Returns the graph's inputs at some positions of the batch.
  using Inputs = std::function<Tensors(const Want&)>;

  // The outputs for this worker's samples of one micro-batch.
  struct Part {
    Range positions;
    Tensors outputs;
  };

  // The plan's shares may change between steps, but nothing else of it.
  Executor(const Graph& graph, const Plan& plan, const Program& program,
           const ParameterStore& store, const Connect& connect, Journal& journal);

  // The calls that `inputs` will get in such a step, in order.
  std::vector<Want> wants(int64_t batch_size, bool training);

  // `step.positions` is not used.
  void begin(const Step& step, Inputs inputs);
  // Runs on until this worker has outputs, or to the end of its schedule. A worker that holds no
  // samples of the last stage does all its work in one call, and gets nothing.
  std::optional<Part> forward();
  // Takes the gradients of the whole batch's loss, for the outputs that forward() has just given.
  void backward(const Tensors& output_gradients);
  // Leaves the sum of all replicas' gradients with whoever updates them.
  void reduce();
  // Under a loss scale, all workers skip it if any gradient has overflowed.
  void update(Optimizer& optimizer);

 private:
  const std::vector<Action>& schedule(int64_t batch_size, bool training);
  bool goes_layerwise(int64_t batch_size, bool training) const;
  std::optional<Part> forward_layerwise();
  void start_early_buckets(NodeId node);
  bool is_last_stage(const Action& action) const;
  std::optional<Want> want_of(const Action& action) const;
  void run_forward(const Action& action);
  void run_backward(const Action& action, ValueMap gradients);
  bool skips_update(Optimizer& optimizer, Communicator& everyone) const;
  void start_reducing(int bucket);
  void average_statistics();
  void gather_shards();

  const Graph& graph_;
  const Plan& plan_;
  const Program& program_;
  const ParameterStore& store_;
  Journal& journal_;
  std::map<Group, Communicator*> groups_;
  std::vector<bool> needs_gradient_;
  std::vector<StageContext> stages_;
  Mailbox mailbox_;
  std::optional<LayerwiseStep> layerwise_;
  std::vector<Stage> scheduled_for_;
  std::map<std::pair<int64_t, bool>, std::vector<Action>> schedules_;

  Step step_;
  Inputs inputs_;
  std::span<const Action> actions_;  // those that are left of this step
  std::map<std::pair<int, int64_t>, StageRun> runs_;
  ValueMap results_;                             // of the last action that computed
  std::optional<std::vector<Action>> unscored_;  // of a layerwise step that has gone forward
  std::vector<Pending> reductions_;
};

}  // namespace abreast
