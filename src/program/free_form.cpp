#include "program/free_form.h"

#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>

#include "worker/checkpointing.h"

namespace abreast {
namespace {

using Errand = ProgramWorker::Errand;
using Rows = std::vector<ProgramWorker::Numbers>;

// In a roll call a normalisation gives its parameter, counted down from -1, as its last number.
void check_turns(const Graph& graph, const Rows& rows) {
  const auto [first, last] = std::ranges::minmax(rows, {}, [](const auto& row) { return row[2]; });
  if (first[2] >= 0 || first[2] == last[2]) return;
  const auto id = static_cast<size_t>(-1 - first[2]);
  throw normalization_in_branch(id < graph.parameters.size() ? graph.parameters[id].name
                                                             : "without weights");
}

}  // namespace

FreeForm::FreeForm(CustomLoop& loop, Tensors tensors)
    : loop_(loop),
      worker_(loop.model().worker()),
      store_(loop.model().store()),
      tensors_(std::move(tensors)) {}

Range FreeForm::share_of(int64_t size) const {
  return share_positions(loop_.model().plan().stages.front(), {0, size})[worker_.id];
}

uint64_t FreeForm::begin(int64_t size, Range positions, double mark) {
  loop_.begin_step(mark, /*may_save=*/true);
  std::tie(size_, positions_) = std::pair(size, positions);
  ModelPart& model = loop_.model();
  const bool is_shared = worker_.count > 1 && model.plan().batch_norm == BatchNorm::global;
  Sharing sharing{.group = is_shared ? &model.peers() : nullptr, .has_samples = !positions.empty()};
  sharing.witness = [this](const at::Tensor& given) {
    const auto is_it = [&](const at::Tensor& tensor) {
      return tensor.const_data_ptr() == given.const_data_ptr();
    };
    const auto id = static_cast<double>(std::ranges::find_if(tensors_, is_it) - tensors_.begin());
    check_turns(loop_.model().graph(),
                loop_.program().roll_call(Errand::normalize, {0, 0, -1 - id}));
  };
  scope_.emplace(std::move(sharing));
  return RandomKey(loop_.program().job().seed).with("step").with(worker_.step).bits(worker_.id);
}

// Every worker has the sums of earlier passes, and only one may add them again. Returns which
// parameters have such a sum.
std::vector<bool> FreeForm::attach_gradients(bool keeps_sums) {
  std::vector<bool> has_sum(tensors_.size());
  for (ParameterId id = 0; id < std::ssize(tensors_); ++id) {
    const at::Tensor& tensor = tensors_[id];
    const at::Tensor& gradient = store_.gradient(id);
    if (tensor.requires_grad() && !gradient.defined()) {
      throw bad_input(
          "{} needs gradients now, but was frozen and in no optimizer when the loop began",
          loop_.model().graph().parameters[id].name)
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

double FreeForm::backward(const Measured& loss, const at::Tensor& scale, bool retains_graph) {
  if (!scope_) throw internal_error("backward() came outside a step");
  const bool has_samples = !positions_.empty();
  const bool is_sum = !loss.count.defined();
  const auto own = [&](const at::Tensor& number) {
    return has_samples && number.defined() ? number.item<double>() : 0;
  };
  const Rows rows = loop_.program().roll_call(
      Errand::backward, {own(loss.total), own(loss.count), has_samples ? 1.0 : 0.0});
  check_turns(loop_.model().graph(), rows);
  double total = 0;
  double count = is_sum ? 1 : 0;
  for (const auto& row : rows) std::tie(total, count) = std::pair(total + row[0], count + row[1]);
  // The program or its scaler may skip the step of such a loss, and end() sees whether it has.
  const bool is_skipped = !std::isfinite(total);
  has_bad_loss_ |= is_skipped;
  loop_.add_loss(
      at::tensor({is_skipped ? 0 : total, is_skipped ? 0 : count, 0.0, 0.0}, at::kDouble));

  const auto keeper =
      std::ranges::find(rows, 1, [](const auto& row) { return row[2]; }) - rows.begin();
  const std::vector<bool> has_sum = attach_gradients(keeper == worker_.id);
  SharingScope::current()->adds_in_place = true;
  if (loss.total.requires_grad()) {
    const at::Tensor part = loss.total.mul(ratio(1, count));
    torch::autograd::backward({scale.defined() ? part.mul(scale) : part}, {}, retains_graph);
  }
  SharingScope::current()->adds_in_place = false;
  if (!has_samples) store_.clear_gradients();

  UsedParameters used{&store_, tensors_.size()};
  for (ParameterId id = 0; id < std::ssize(tensors_); ++id) {
    const at::Tensor& gradient = tensors_[id].grad();
    if (gradient.defined() && (has_sum[id] || (has_samples && gradient._version() > 0)))
      used.ids.insert(id);
  }
  std::vector<Pending> sums;
  for (const ParameterStore::Flat& bucket : store_.buckets())
    sums.push_back(loop_.model().peers().all_reduce(bucket.gradients));
  for (Pending& sum : sums) sum.wait();
  for (const ParameterId id : unused_parameters(worker_, used)) tensors_[id].mutable_grad().reset();
  worker_.journal.enter(Phase::compute);
  return ratio(total, count);
}

void FreeForm::pause() {
  scope_.reset();
  loop_.program().return_to_program();
}

void FreeForm::end() {
  scope_.reset();
  // The program may have given a parameter other memory, as `p.data = p.data.clamp(...)` does.
  for (ParameterId id = 0; id < std::ssize(tensors_); ++id) {
    const at::Tensor& value = store_.value(id);
    if (tensors_[id].const_data_ptr() != value.const_data_ptr())
      tensors_[id].set_data(value.copy_(tensors_[id].detach()));
  }
  if (loop_.model().plan().batch_norm == BatchNorm::local) average_statistics();
  if (std::exchange(has_bad_loss_, false)) check_finite(loop_.model());
  loop_.end_step(size_);
}

void FreeForm::average_statistics() {
  for (const ParameterStore::Flat& flat : store_.statistics()) {
    flat.values.mul_(static_cast<double>(positions_.size()) / static_cast<double>(size_));
    loop_.model().peers().all_reduce(flat.values).wait();
  }
}

}  // namespace abreast
