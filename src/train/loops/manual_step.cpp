#include "train/loops/manual_step.h"

#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>

#include "train/checkpoint/checkpoint.h"

namespace abreast::engine {
namespace {

using Rows = std::vector<ProgramWorker::Numbers>;

// In a desync check a normalisation gives its parameter, counted down from -1, as its last number.
void check_turns(const Graph& graph, const Rows& rows) {
  const auto [first, last] = std::ranges::minmax(rows, {}, [](const auto& row) { return row[2]; });
  if (first[2] >= 0 || first[2] == last[2]) return;
  const auto id = static_cast<size_t>(-1 - first[2]);
  throw normalization_in_branch(id < graph.parameters.size() ? graph.parameters[id].name
                                                             : "without weights");
}

}  // namespace

ManualStep::ManualStep(UserLoop& loop, Tensors tensors)
    : loop_(loop),
      model_(loop.trainer().model()),
      worker_(model_.worker()),
      store_(model_.store()),
      tensors_(std::move(tensors)) {}

Range ManualStep::share_of(int64_t size) const {
  return share_positions(model_.plan().stages.front(), {0, size})[worker_.id];
}

uint64_t ManualStep::begin(int64_t size, Range positions, double fingerprint) {
  loop_.begin_step(fingerprint, /*may_save=*/true);
  std::tie(size_, positions_) = std::pair(size, positions);
  ReplicaContext context{.group = model_.executor().batch_group(0),
                         .has_samples = !positions.empty()};
  context.hook = [this](const at::Tensor& given) {
    const auto is_it = [&](const at::Tensor& tensor) {
      return tensor.const_data_ptr() == given.const_data_ptr();
    };
    const auto id = static_cast<double>(std::ranges::find_if(tensors_, is_it) - tensors_.begin());
    check_turns(model_.graph(),
                loop_.program().desync_check(SyncPoint::normalize, {0, 0, -1 - id}));
  };
  scope_.emplace(std::move(context));
  return loop_.trainer().step_random().bits(worker_.id);
}

// Every worker has the sums of earlier passes, and only one may add them again. Returns which
// parameters have such a sum.
std::vector<bool> ManualStep::attach_gradients(bool keeps_sums) {
  std::vector<bool> has_sum(tensors_.size());
  for (ParameterId id = 0; id < std::ssize(tensors_); ++id) {
    const at::Tensor& tensor = tensors_[id];
    const at::Tensor& gradient = store_.gradient(id);
    if (tensor.requires_grad() && !gradient.defined()) {
      throw bad_input(
          "{} needs gradients now, but was frozen and in no optimizer when the loop began",
          model_.graph().parameters[id].name)
          .with_hint(
              "give it to the optimizer from the start; it stays as it is for as long as it is "
              "frozen");
    }
    if (!gradient.defined()) continue;
    has_sum[id] = tensor.grad().defined();
    if (!has_sum[id] || !keeps_sums) {
      gradient.zero_();
    } else if (tensor.grad().const_data_ptr() != gradient.const_data_ptr()) {
      gradient.copy_(tensor.grad());
    }
    tensor.mutable_grad() = gradient.variable_data();
  }
  return has_sum;
}

double ManualStep::backward(const SumAndCount& loss, const at::Tensor& scale, bool retains_graph) {
  if (!scope_) throw internal_error("backward() came outside a step");
  const bool has_samples = !positions_.empty();
  const bool is_sum = !loss.count.defined();
  const auto own = [&](const at::Tensor& number) {
    return has_samples && number.defined() ? number.item<double>() : 0;
  };
  const Rows rows = loop_.program().desync_check(
      SyncPoint::backward, {own(loss.total), own(loss.count), has_samples ? 1.0 : 0.0});
  check_turns(model_.graph(), rows);
  double total = 0;
  double count = is_sum ? 1 : 0;
  for (const auto& row : rows) std::tie(total, count) = std::pair(total + row[0], count + row[1]);
  // The program or its scaler may skip the step of such a loss, and end() sees whether it has.
  const bool is_skipped = !std::isfinite(total);
  has_bad_loss_ |= is_skipped;
  loop_.trainer().add_metrics(
      at::tensor({is_skipped ? 0 : total, is_skipped ? 0 : count, 0.0, 0.0}, at::kDouble));

  const auto first_with_samples =
      std::ranges::find(rows, 1, [](const auto& row) { return row[2]; }) - rows.begin();
  const std::vector<bool> has_sum = attach_gradients(first_with_samples == worker_.id);
  ReplicaScope::current()->adds_in_place = true;
  if (loss.total.requires_grad()) {
    const at::Tensor part = loss.total.mul(ratio(1, count));
    torch::autograd::backward({scale.defined() ? part.mul(scale) : part}, {}, retains_graph);
  }
  ReplicaScope::current()->adds_in_place = false;
  if (!has_samples) store_.clear_gradients();

  UsedParameters used{&store_, tensors_.size()};
  for (ParameterId id = 0; id < std::ssize(tensors_); ++id) {
    const at::Tensor& gradient = tensors_[id].grad();
    if (gradient.defined() && (has_sum[id] || (has_samples && gradient._version() > 0)))
      used.ids.insert(id);
  }
  model_.executor().reduce_gradients();
  for (const ParameterId id : unused_parameters(worker_, used)) tensors_[id].mutable_grad().reset();
  worker_.heartbeat.enter(Phase::compute);
  return ratio(total, count);
}

void ManualStep::pause() {
  scope_.reset();
  loop_.program().return_to_program();
}

void ManualStep::end() {
  scope_.reset();
  // The program may have given a parameter other memory, as `p.data = p.data.clamp(...)` does.
  for (ParameterId id = 0; id < std::ssize(tensors_); ++id) {
    const at::Tensor& value = store_.value(id);
    if (tensors_[id].const_data_ptr() != value.const_data_ptr())
      tensors_[id].set_data(value.copy_(tensors_[id].detach()));
  }
  model_.executor().average_statistics(static_cast<double>(positions_.size()) /
                                       static_cast<double>(size_));
  if (std::exchange(has_bad_loss_, false)) check_finite(model_);
  loop_.end_step(size_);
}

}  // namespace abreast::engine
