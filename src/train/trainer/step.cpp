#include "train/trainer/step.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "train/trainer/whole_batch_loss.h"

namespace abreast::engine {
namespace {

// Keeps the slice that the executor last asked for, less its inputs.
class Fetcher {
 public:
  Fetcher(Executor& executor, const Step& step, const FetchSlice& fetch) {
    executor.begin(step, [this, &fetch](const SliceRequest& slice) {
      std::tie(batch_, positions_) = std::pair(fetch(slice), slice.positions);
      return std::exchange(batch_.inputs, {});
    });
  }
  Fetcher(const Fetcher&) = delete;
  Fetcher& operator=(const Fetcher&) = delete;

  // Shows a part's outputs to the batch's hook, and returns what they are scored against.
  Targets finish(const Executor::Part& part) const {
    const auto [begin, end] = part.positions;
    if (begin == end) return {};
    if (batch_.hook) batch_.hook(part.outputs);
    if (part.positions == positions_) return batch_.targets;
    return rows_of(batch_, {begin - positions_.begin, end - positions_.begin}).targets;
  }

 private:
  Batch batch_;
  Range positions_;
};

FetchRows flattened(const FetchSlice& fetch) {
  return [&fetch](const SliceRequest& slice) {
    Batch batch = fetch(slice);
    Tensors all;
    for_each_tensor(batch, [&](const at::Tensor& rows) { all.push_back(rows); });
    return all;
  };
}

// Each worker sees only its own stages and shards, so they vote. This waits for the device.
bool skips_update(const ParameterStore& store, Optimizer& optimizer, Communicator& peers) {
  const at::Tensor total = at::zeros({1}, store.options());
  for (const ParameterStore::Flat& flat : store.buckets()) {
    if (flat.gradients.defined()) total.add_(flat.gradients.sum(at::kFloat));
  }
  peers.all_reduce(total).wait();
  const bool has_overflowed = !std::isfinite(total.item<float>());
  // Once the scale is down to 1 it cannot be the cause, so the fault must show.
  const bool skips = has_overflowed && optimizer.loss_scale.factor > 1;
  optimizer.loss_scale.follow(has_overflowed, optimizer.spec().growth_steps);
  if (skips) store.clear_gradients();
  return skips;
}

void scale_gradients(const ParameterStore& store, const at::Tensor& factor) {
  if (factor.is_cpu() && factor.item<float>() == 1) return;
  for (const ParameterStore::Flat& bucket : store.buckets()) {
    if (bucket.gradients.defined()) bucket.gradients.mul_(factor.to(bucket.gradients.device()));
  }
}

}  // namespace

at::Tensor forward_backward(Executor& executor, const Step& step, const FetchSlice& fetch,
                            const Objective& objective) {
  const ParameterStore& store = executor.store();
  const std::optional<SliceRequest> labels = executor.whole_labels(step.batch_size);
  const Tensors all_labels = labels ? fetch(*labels).targets.labels : Tensors();
  Fetcher fetcher(executor, step, fetch);
  const at::Tensor penalty = weight_penalty(executor.graph(), store);
  at::Tensor total;
  const auto go_backward = [&](const Objective::Score& score) {
    if (score.sums.defined()) total = total.defined() ? total.add_(score.sums) : score.sums;
    for (const auto& [id, term] : score.parameter_gradients)
      store.gradient(id).add_(term, step.loss_scale);
    if (step.training) executor.backward(score.gradients);
  };
  std::vector<UnscoredPart> waiting;
  while (std::optional<Executor::Part> part = executor.forward()) {
    Targets targets = fetcher.finish(*part);
    if (needs_gathered_outputs(executor.graph().loss, part->sharing.get())) {
      waiting.push_back({*part, std::move(targets)});
      if (!part->is_last) continue;
      const std::vector<Objective::Score> scores = score_gathered(
          objective, step, std::exchange(waiting, {}), all_labels, store.options().device());
      part.reset();
      std::ranges::for_each(scores, go_backward);
      continue;
    }
    Step own = step;
    std::tie(own.positions, own.sharing) = std::tie(part->positions, part->sharing);
    targets.all_labels = all_labels;
    const Objective::Score score =
        own.positions.empty() ? Objective::Score() : objective.score(own, part->outputs, targets);
    part.reset();
    go_backward(score);
  }
  if (!total.defined())
    total = at::zeros({objective.sum_count()}, store.options().dtype(at::kDouble));
  objective.add_weight_penalty(total, penalty, step.batch_size);
  return total;
}

void apply_update(Executor& executor, Optimizer& optimizer, const std::function<void()>& commit) {
  const Graph& graph = executor.graph();
  const ParameterStore& store = executor.store();
  Communicator& peers = executor.peers();
  executor.heartbeat().enter(Phase::compute);
  if (graph.needs_loss_scale() && skips_update(store, optimizer, peers)) {
    commit();
    return;
  }
  if (optimizer.prepare_gradients()) {
    clip_gradients(graph, store, optimizer.spec().clipping, peers);
    clip_rates(graph, store, optimizer.spec().larc, optimizer.rate(), peers);
  }
  commit();
  optimizer.step();
  executor.gather_shards();
  constrain(graph, store);
}

StepRunner::StepRunner(ModelPart& model, OwnStep own_step)
    : model_(model),
      own_step_(std::move(own_step)),
      requests_row_(at::zeros({2}, model.store().options().dtype(at::kDouble))) {}

at::Tensor StepRunner::train(BatchShape shape, const FetchSlice& fetch, RandomKey random,
                             const Objective& objective, Optimizer& optimizer,
                             std::span<const double> states, const Commit& commit) {
  const Graph& graph = model_.graph();
  const ParameterStore& store = model_.store();
  Executor& executor = model_.executor();
  const Step step{.training = true,
                  .random = random,
                  .batch_size = shape.samples,
                  .length = shape.length,
                  .loss_scale = graph.needs_loss_scale() ? optimizer.loss_scale.factor : 1,
                  .states = states};
  if (own_step_) {
    at::Tensor sums = sum_over_peers(own_step_(model_, step, flattened(fetch)));
    commit(sums);
    return sums;
  }
  const at::Tensor local_sums = forward_backward(executor, step, fetch, objective);
  executor.reduce();
  at::Tensor sums = sum_over_peers(local_sums);
  if (objective.needs_correction())
    scale_gradients(store, objective.correction(sums, shape.samples));
  add_penalty_gradients(graph, store);
  if (optimizer.spec().run_gradient_hooks) optimizer.spec().run_gradient_hooks();
  if (objective.shows_gradient_norm())
    objective.set_gradient_norm(sums, gradient_norm(graph, store, model_.peers()));
  apply_update(executor, optimizer, [&] { commit(sums); });
  return sums;
}

at::Tensor StepRunner::evaluate(BatchShape shape, const FetchSlice& fetch,
                                const Objective& objective, std::span<const double> states) {
  const Step step{.batch_size = shape.samples, .length = shape.length, .states = states};
  return sum_over_peers(own_step_ ? own_step_(model_, step, flattened(fetch))
                                  : forward_backward(model_.executor(), step, fetch, objective));
}

void StepRunner::predict(BatchShape shape, const FetchSlice& fetch,
                         const std::function<void(const Executor::Part&)>& take) {
  Fetcher fetcher(model_.executor(), {.batch_size = shape.samples, .length = shape.length}, fetch);
  while (const std::optional<Executor::Part> part = model_.executor().forward()) {
    if (part->positions.empty()) continue;
    fetcher.finish(*part);
    take(*part);
  }
  // With no collective to keep the workers in step, the leader's progress would not be the job's.
  model_.peers().all_reduce(at::zeros({1}, model_.store().options())).wait();
}

// A request reaches the workers at different moments. It rides on a sum that they need anyway, and
// so takes effect in all of them after the same step.
at::Tensor StepRunner::sum_over_peers(const at::Tensor& sums) {
  if (const Requests requests = model_.worker().take_requests(); requests != requests_) {
    requests_ = requests;
    requests_row_[0].fill_(requests.checkpoint ? 1 : 0);
    requests_row_[1].fill_(requests.stop ? 1 : 0);
  }
  at::Tensor all = at::cat({sums, requests_row_});
  model_.peers().all_reduce(all).wait();
  return all;
}

}  // namespace abreast::engine
