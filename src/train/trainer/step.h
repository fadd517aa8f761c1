#pragma once

// The phases of one step, on one worker's executor. Every worker of the plan makes the same calls.

#include <functional>

#include "runtime/executor/model_part.h"
#include "train/data/source.h"
#include "train/model/model_spec.h"

namespace abreast::engine {

// Gives this worker a slice of the step's batch, on its device.
using FetchSlice = std::function<Batch(const SliceRequest&)>;

// Runs the forward pass and the loss, and in training the backward pass. Returns the objective's
// sums over this worker's samples.
at::Tensor forward_backward(Executor& executor, const Step& step, const FetchSlice& fetch,
                            const Objective& objective);

// Clips the reduced gradients and applies them. Under a loss scale, all workers skip the update if
// any gradient has overflowed. Either way it calls `commit` after its last collective on gradients.
void apply_update(
    Executor& executor, Optimizer& optimizer, const std::function<void()>& commit = [] {});

// Takes whole steps. train() and evaluate() return the objective's sums over the whole batch,
// followed by the workers' requests, as a MetricAccumulator takes them.
class StepRunner {
 public:
  // It is given the sums just before the update.
  using Commit = std::function<void(const at::Tensor&)>;

  explicit StepRunner(ModelPart& model, OwnStep own_step = {});

  at::Tensor train(
      BatchShape shape, const FetchSlice& fetch, RandomKey random, const Objective& objective,
      Optimizer& optimizer, std::span<const double> states = {},
      const Commit& commit = [](const at::Tensor&) {});
  at::Tensor evaluate(BatchShape shape, const FetchSlice& fetch, const Objective& objective,
                      std::span<const double> states);
  void predict(BatchShape shape, const FetchSlice& fetch,
               const std::function<void(const Executor::Part&)>& take);

 private:
  at::Tensor sum_over_peers(const at::Tensor& sums);

  ModelPart& model_;
  OwnStep own_step_;
  Requests requests_;
  at::Tensor requests_row_;
};

}  // namespace abreast::engine
