#pragma once

#include <cstdint>

#include "runtime/executor/executor.h"
#include "runtime/executor/state_transfer.h"
#include "runtime/worker/worker.h"

namespace abreast::engine {

// One worker's part of a model under a plan: the parameters that it holds, and their executor.
class ModelPart {
 public:
  ModelPart(const Graph& graph, Plan plan, Worker& worker, bool training);

  Worker& worker() const { return worker_; }
  const Graph& graph() const { return graph_; }
  const Plan& plan() const { return plan_; }
  const ParameterStore& store() const { return store_; }
  Executor& executor() { return executor_; }
  // Only its shares may be changed, and only between loaders.
  Plan& plan() { return plan_; }
  Communicator& peers() const { return peers_; }  // all the plan's devices

  StateGatherer gatherer() const;
  // Gives all holders of each parameter the first one's values.
  void agree_on_weights() const;

  // Counts those samples of such a batch that pass through each device.
  void count_samples(int64_t size);
  const std::vector<int64_t>& samples() const { return samples_; }  // by worker
  // What this device has done so far, as far as its clock has caught up.
  DeviceUsage usage() const;

 private:
  const Graph& graph_;
  Plan plan_;
  Worker& worker_;
  CommPlan comm_plan_;
  ParameterStore store_;
  Executor executor_;
  Communicator& peers_;
  std::vector<int64_t> samples_;
};

}  // namespace abreast::engine
