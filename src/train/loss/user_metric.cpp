#include "train/loss/user_metric.h"

#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include "runtime/executor/elements.h"
#include "runtime/executor/function.h"
#include "runtime/executor/sharing.h"
#include "runtime/sharding/boundary.h"

namespace abreast::engine {
namespace {

at::Tensor sum_of(const at::Tensor& values) {
  return values.dim() == 0 ? values : values.sum();
}

// The part of the batch that a metric is given, and the way back to this rank's rows.
class MetricView {
 public:
  MetricView(const UserMetric& metric, const Step& step)
      : partition_(metric.takes_plain_tensors ? nullptr : partition_of(step)) {}

  bool is_sharded() const { return partition_ != nullptr; }
  at::Tensor batch(const at::Tensor& rows) const {
    return partition_ ? sharding::from_local(rows, {partition_}) : rows;
  }
  at::Tensor rows(const at::Tensor& batch) const {
    return partition_ && batch.defined() ? sharding::local_rows(batch, {partition_}, "the loss")
                                         : batch;
  }
  at::Tensor term(const at::Tensor& sum) const {
    return partition_ && sum.defined() ? sharding::local_term(sum, *partition_, "the loss") : sum;
  }
  at::Tensor number(const at::Tensor& sum, c10::Device device) const {
    const at::Tensor own = term(sum.detach());
    const auto options = at::TensorOptions(at::kDouble).device(device);
    return own.defined() ? own.to(options, /*non_blocking=*/false, /*copy=*/true)
                         : at::full({}, 0, options);
  }

 private:
  sharding::PartitionPtr partition_;
};

}  // namespace

at::Tensor reduce_score(const UserScore& score, int64_t batch_size) {
  const at::Tensor& value = score.value;
  if (score.count.defined()) {
    const at::Tensor count = sum_of(score.count);
    return sum_of(value).mul(count.ne(0)).div(count.masked_fill(count.eq(0), 1));
  }
  if (value.numel() == 1) return value.reshape({});
  if (value.dim() == 0 || value.size(0) != batch_size) {
    throw Error(Failure::user,
                "the loss has the shape {}; it must be one number, or have a row for each sample",
                format_shape(value.sizes().vec()));
  }
  return value.mean();
}

bool returns_count(const UserMetric& metric, const Graph& graph, const Tensors& example_labels,
                   c10::Device device) try {
  constexpr int64_t kSamples = 2;
  Tensors outputs;
  for (const ValueId output : graph.outputs) {
    outputs.push_back(at::full(batched(kSamples, graph.values[output]), 0.01,
                               at::TensorOptions(type_of(graph, output)).device(device)));
  }
  return metric.measure(outputs, repeated(example_labels, kSamples, device)).count.defined();
} catch (const std::exception&) {
  return false;  // the whole batch is right for any function
}

Measurement measure(const UserMetric& metric, const Step& step, const Tensors& outputs,
                    const Tensors& labels, const Tensors& all_labels, bool differentiates) {
  const MetricView view(metric, step);
  const c10::Device device = outputs.front().device();
  const c10::AutoGradMode tracing(differentiates);
  Tensors leaves;
  for (const at::Tensor& output : outputs)
    leaves.push_back(
        view.batch(output.detach()).requires_grad_(differentiates && output.is_floating_point()));
  Tensors given = all_labels;
  if (!view.is_sharded() || all_labels.empty()) {
    given.resize(labels.size());
    std::ranges::transform(labels, given.begin(),
                           [&](const at::Tensor& x) { return view.batch(x); });
  }
  const int64_t size = leaves.front().size(0);
  const UserScore score = metric.measure(leaves, given);
  if (metric.is_by_share && !score.count.defined())
    throw bad_input("'{}' must return a count always or never", metric.name);

  // As in Keras, an epoch's score is the mean over the samples of their batches' scores.
  at::Tensor loss;
  Measurement found;
  if (score.count.defined()) {
    found.sums = at::stack(
        {view.number(sum_of(score.value), device), view.number(sum_of(score.count), device)});
  } else {
    loss = reduce_score(score, size);
    const at::Tensor total = view.number(loss, device).mul(size);
    found.sums = at::stack({total, total.new_full({}, outputs.front().size(0))});
  }
  if (!differentiates) return found;
  if (!loss.defined())
    loss =
        metric.is_by_share ? sum_of(score.value).div(step.batch_size) : reduce_score(score, size);
  if (!loss.requires_grad())
    throw Error(Failure::user, "the loss does not depend on the model's outputs");

  for (const auto& [id, tensor] : score.parameters) leaves.push_back(tensor);
  const Tensors gradients = gradients_of(loss, leaves);
  for (size_t i = 0; i < outputs.size(); ++i) found.gradients.push_back(view.rows(gradients[i]));
  for (size_t i = 0; i < score.parameters.size(); ++i) {
    if (const at::Tensor term = view.term(gradients[outputs.size() + i]); term.defined())
      found.parameter_gradients.emplace_back(score.parameters[i].first, term);
  }
  return found;
}

Criterion user_criterion(
    std::function<at::Tensor(const at::Tensor& labels, const at::Tensor& output)> values) {
  return {.labels = Labels::own,
          .values =
              [values = std::move(values)](const Estimate& estimate, const at::Tensor& labels) {
                const sharding::Placement rows{sharding::BatchScope::current()};
                if (!rows.partition) return values(labels, estimate.output());
                const Tensors batch = sharding::leave_rows(
                    rows, {labels.contiguous(), estimate.output().contiguous()}, {0});
                return sharding::enter_rows(rows, {values(batch[0], batch[1])}, {0})[0];
              },
          .sees_whole_batch = true};
}

}  // namespace abreast::engine
