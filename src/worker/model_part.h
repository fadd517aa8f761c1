#pragma once

#include <cstdint>
#include <functional>

#include "data/loader.h"
#include "model/objective.h"
#include "model/state_transfer.h"
#include "worker/executor.h"
#include "worker/worker.h"

namespace abreast {

// One worker's part of a model under a plan, and the steps that it takes with its peers.
class ModelPart {
 public:
  ModelPart(const Graph& graph, Plan plan, Worker& worker, bool training);

  Worker& worker() const { return worker_; }
  const Graph& graph() const { return graph_; }
  const Plan& plan() const { return plan_; }
  const ParameterStore& store() const { return store_; }
  // Only its shares may be changed, and only between loaders.
  Plan& plan() { return plan_; }
  Communicator& peers() const { return peers_; }  // all the plan's devices

  StateGatherer gatherer() const;
  // Gives all holders of each parameter the first one's values.
  void agree_on_weights() const;

  std::unique_ptr<Loader> load(Batches& batches, Range steps, const Objective* trained);

  // Each takes one step on the next batch. The first two return the sums
  // and counts of the whole batch, and then the workers' requests.
  using Portions = std::function<Portion(const Want&)>;
  at::Tensor train_on(Extent extent, const Portions& portions, RandomKey random,
                      const Objective& objective, Optimizer& optimizer);
  at::Tensor test_on(Extent extent, const Portions& portions, const Objective& objective);
  void predict_on(Extent extent, const Portions& portions,
                  const std::function<void(const Executor::Part&)>& take);

  // Counts those samples of such a batch that pass through this device.
  void count_samples(int64_t size) { samples_ += own_samples(size); }
  // What this device has done so far. This waits for the device.
  DeviceUsage usage() const;

 private:
  at::Tensor score(const Step& step, const Portions& portions, const Objective& objective);

  void correct_gradients(const at::Tensor& factor) const;
  at::Tensor sum_over_peers(const at::Tensor& tally);
  int64_t own_samples(int64_t size) const;

  const Graph& graph_;
  Plan plan_;
  Worker& worker_;
  Program program_;
  ParameterStore store_;
  Executor executor_;
  Communicator& peers_;
  Requests requests_;
  at::Tensor requests_row_;
  int64_t samples_ = 0;
};

}  // namespace abreast
