#include "worker/model_part.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <sys/resource.h>

#include "plan/describe.h"

namespace abreast {

ModelPart::ModelPart(const Graph& graph, Plan plan, Worker& worker, bool training)
    : graph_(graph),
      plan_(std::move(plan)),
      worker_(worker),
      program_(make_program(graph, plan_)),
      store_(graph, program_, {worker.id, worker.device, training, plan_.shard_optimizer}),
      executor_(graph, plan_, program_, store_, worker.connect, worker.journal),
      peers_(worker.connect(plan_.devices())),
      requests_row_(at::zeros({2}, store_.options().dtype(at::kDouble))) {}

StateGatherer ModelPart::gatherer() const {
  return {graph_, store_, peers_, plan_.devices(), worker_.journal};
}

void ModelPart::agree_on_weights() const {
  for (const std::vector<Bucket>* buckets :
       {&program_.buckets, &program_.statistics, &program_.frozen}) {
    for (const auto& [parameters, devices] : *buckets) {
      if (!std::ranges::binary_search(devices, worker_.id)) continue;
      for (const ParameterId id : parameters)
        worker_.connect(devices).broadcast(store_.value(id), 0).wait();
    }
  }
}

std::unique_ptr<Loader> ModelPart::load(Batches& batches, Range steps, const Objective* trained) {
  return std::make_unique<Loader>(
      batches, steps, [&](int64_t size) { return executor_.wants(size, trained != nullptr); },
      worker_.device, trained);
}

at::Tensor ModelPart::score(const Step& step, const Portions& portions,
                            const Objective& objective) {
  Portion portion;
  executor_.begin(step, [&](const Want& want) {
    portion = portions(want);
    return std::move(portion.inputs);
  });
  const at::Tensor penalty = weight_penalty(graph_, store_);
  at::Tensor tally;
  while (std::optional<Executor::Part> part = executor_.forward()) {
    const auto [sums, gradients] = objective.score(step, part->outputs, portion.targets);
    if (portion.witness) portion.witness(part->outputs);
    part.reset();
    tally = tally.defined() ? tally.add_(sums) : sums;
    if (step.training) executor_.backward(gradients);
  }
  if (!tally.defined()) tally = requests_row_.new_zeros({objective.sum_count()});
  objective.add_weight_penalty(tally, penalty, step.batch_size);
  return tally;
}

// A request reaches the workers at different moments. Riding on a sum that they need anyway, it
// takes effect in all of them after the same step.
at::Tensor ModelPart::sum_over_peers(const at::Tensor& tally) {
  if (const Requests requests = worker_.take_requests(); requests != requests_) {
    requests_ = requests;
    requests_row_[0].fill_(requests.checkpoint ? 1 : 0);
    requests_row_[1].fill_(requests.stop ? 1 : 0);
  }
  at::Tensor all = at::cat({tally, requests_row_});
  peers_.all_reduce(all).wait();
  return all;
}

at::Tensor ModelPart::train_on(Extent extent, const Portions& portions, RandomKey random,
                               const Objective& objective, Optimizer& optimizer) {
  const at::Tensor tally =
      score({.training = true,
             .random = random,
             .batch_size = extent.samples,
             .length = extent.length,
             .loss_scale = graph_.needs_loss_scale() ? optimizer.loss_scale.factor : 1},
            portions, objective);
  executor_.reduce();
  at::Tensor sums = sum_over_peers(tally);
  if (objective.has_own_loss()) correct_gradients(objective.correction(sums, extent.samples));
  add_penalty_gradients(graph_, store_);
  if (optimizer.spec().run_gradient_hooks) optimizer.spec().run_gradient_hooks();
  if (objective.shows_gradient_norm())
    objective.set_gradient_norm(sums, gradient_norm(graph_, store_, peers_));
  executor_.update(optimizer);
  return sums;
}

void ModelPart::correct_gradients(const at::Tensor& factor) const {
  if (factor.is_cpu() && factor.item<float>() == 1) return;
  for (const ParameterStore::Flat& bucket : store_.buckets()) {
    if (bucket.gradients.defined()) bucket.gradients.mul_(factor);
  }
}

at::Tensor ModelPart::test_on(Extent extent, const Portions& portions, const Objective& objective) {
  return sum_over_peers(
      score({.batch_size = extent.samples, .length = extent.length}, portions, objective));
}

void ModelPart::predict_on(Extent extent, const Portions& portions,
                           const std::function<void(const Executor::Part&)>& take) {
  Portion portion;
  executor_.begin({.batch_size = extent.samples, .length = extent.length}, [&](const Want& want) {
    portion = portions(want);
    return std::move(portion.inputs);
  });
  while (const std::optional<Executor::Part> part = executor_.forward()) {
    if (portion.witness) portion.witness(part->outputs);
    take(*part);
  }
  // With no collective to keep them in step, the lead's progress would not be the job's.
  peers_.all_reduce(at::zeros({1}, store_.options())).wait();
}

int64_t ModelPart::own_samples(int64_t size) const {
  for (const Stage& stage : plan_.stages) {
    const auto mine = std::ranges::find(stage.replicas, worker_.id, &Replica::device);
    if (mine == stage.replicas.end()) continue;
    const Range rest{.begin = 0, .end = size % plan_.micro_batch_size};
    return size / plan_.micro_batch_size * mine->share +
           (rest.empty() ? 0 : share_positions(stage, rest)[mine - stage.replicas.begin()].size());
  }
  return 0;
}

DeviceUsage ModelPart::usage() const {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const int64_t buffers = worker_.device.is_cpu() ? worker_.buffer_bytes() : 0;
  return {.samples = samples_,
          .layers = layers_on(graph_, plan_, worker_.id),
          .weight_bytes = store_.weight_bytes(),
          .peak_memory_bytes = worker_.memory.peak_bytes() - worker_.idle_bytes + buffers,
          .peak_resident_bytes = usage.ru_maxrss * 1024,
          .compute_seconds = worker_.clock.seconds(Activity::compute),
          .wait_seconds = worker_.clock.seconds(Activity::wait),
          .input_seconds = worker_.clock.seconds(Activity::input)};
}

}  // namespace abreast
