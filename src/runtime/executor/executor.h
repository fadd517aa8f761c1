#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "core/plan/schedule.h"
#include "runtime/comm/communicator.h"
#include "runtime/executor/layerwise.h"
#include "runtime/executor/sharing.h"
#include "runtime/executor/stage_run.h"
#include "runtime/executor/stage_transport.h"
#include "runtime/executor/step_capturer.h"
#include "runtime/executor/work_stealing.h"

namespace abreast::engine {

// Runs one worker's schedule. Under every plan, a training step is:
//
//   executor.begin(step, inputs);
//   while (auto part = executor.forward()) executor.backward(gradients_of_the_loss(*part));
//   executor.reduce();
//   optimizer.step();
//   executor.gather_shards();
//
// and inference is the same without backward() and what follows it. Every worker of the plan makes
// these calls.
class Executor {
 public:
  // Returns the graph's inputs at some positions of the batch. A Part may have only some of those.
  using Inputs = std::function<Tensors(const SliceRequest&)>;

  // The outputs for this worker's samples of one micro-batch. There are none if it has no samples.
  struct Part {
    Range positions;
    Tensors outputs;
    std::shared_ptr<const Sharing> sharing;  // null unless the graph or its loss is a user's code
    bool is_last = false;                    // of the step
  };

  // The plan's shares may change between steps, but nothing else of it.
  Executor(const Graph& graph, const Plan& plan, const CommPlan& comm_plan,
           const ParameterStore& store, const Connect& connect, Heartbeat& heartbeat);

  // Lets steady steps become CUDA graphs, where the plan and the model suit that.
  void allow_capture(std::function<void(const std::string&)> warn);

  // The calls that `inputs` will get in such a step, in order.
  std::vector<SliceRequest> slices(int64_t batch_size, bool training);

  // `step.positions` is not used.
  void begin(const Step& step, Inputs inputs);
  // Runs on until the last stage has gone forward, or to the end of the schedule. A worker that
  // does not hold that stage does all its work in one call, and gets nothing.
  std::optional<Part> forward();
  // Takes the gradients of the whole batch's loss, for the outputs that forward() has just given.
  // In a layerwise step, it may instead be called for each part in turn after the last has come.
  void backward(const Tensors& output_gradients);
  // Leaves the sum of all replicas' gradients with whoever updates them, and makes the replicas'
  // running statistics the same.
  void reduce();
  // Gives every replica the weights that the others have updated, if the optimizer is sharded.
  void gather_shards();

  // The parts of reduce(), for a program that runs the forward and backward passes itself. `share`
  // is the fraction of the batch that this worker has seen.
  void start_reducing(int bucket);
  void finish_reductions();
  void average_statistics(double share);

  // It is null unless the replicas take rows from each other in training.
  const WorkStealing* stealing() const {
    return stealing_ && plan_.stealing.is_on ? &*stealing_ : nullptr;
  }
  const Graph& graph() const { return graph_; }
  const ParameterStore& store() const { return store_; }
  Heartbeat& heartbeat() const { return heartbeat_; }
  Communicator& peers() const { return *groups_.at(plan_.devices()); }
  // The slice in which a worker of the last stage gets the whole batch's labels, if the loss needs
  // them. It comes before any other.
  std::optional<SliceRequest> whole_labels(int64_t batch_size) const;

 private:
  const std::vector<Action>& schedule(int64_t batch_size, bool training);
  bool goes_layerwise(int64_t batch_size, bool training) const;
  std::optional<Part> forward_layerwise();
  std::optional<Part> forward_stealing();
  void start_early_buckets(NodeId node, std::optional<ParameterId> complete = {});
  std::shared_ptr<const Sharing> sharing_of(const Action& action) const;
  Part part_of(const Action& action, Tensors outputs) const;
  bool is_last_stage(const Action& action) const;
  std::optional<SliceRequest> slice_of(const Action& action) const;
  void run_forward(const Action& action);
  void run_backward(const Action& action, ValueMap gradients);
  void run_deferred(const Action& action);
  void share_carried_rows();
  double share_in(const Group& replicas);
  void start_averaging(const std::function<double(const Group&)>& share);

  const Graph& graph_;
  const Plan& plan_;
  const CommPlan& comm_plan_;
  const ParameterStore& store_;
  Heartbeat& heartbeat_;
  std::map<Group, Communicator*> groups_;
  std::vector<bool> needs_gradient_;
  bool has_user_code_;
  std::map<ParameterId, int> carried_;  // each such parameter, and its stage
  std::vector<StageContext> stages_;
  StageTransport transport_;
  std::optional<LayerwiseStep> layerwise_;
  std::optional<StepCapturer> capturer_;
  std::optional<WorkStealing> stealing_;
  std::vector<Stage> scheduled_for_;
  std::map<std::pair<int64_t, bool>, std::vector<Action>> schedules_;

  Step step_;
  Inputs inputs_;
  std::span<const Action> actions_;  // those that are left of this step
  std::map<std::pair<int, int64_t>, StageRun> runs_;
  std::map<std::pair<int, int64_t>, DeferredWork> deferred_;
  CapturedStep* replay_ = nullptr;  // of this step, in place of a run
  ValueMap results_;                // of the last action that computed
  // The parts of a layerwise step that has gone forward, and how many have been given and scored.
  std::optional<std::vector<Action>> unscored_;
  size_t given_ = 0;
  size_t scored_ = 0;
  std::set<ParameterId> complete_gradients_;
  std::set<int> started_buckets_;
  std::vector<Work> reductions_;
};

}  // namespace abreast::engine
