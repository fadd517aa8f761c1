#include "train/modules/replica_context.h"

#include <ATen/ops/batch_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/instance_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/nll_loss_nd_compositeimplicitautograd_dispatch.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "train/layers/batch_normalization.h"
#include "train/modules/differentiable.h"
#include "train/modules/fast_layers.h"

namespace abreast::engine {
namespace {

namespace library = at::compositeimplicitautograd;
using Optional = const std::optional<at::Tensor>&;

thread_local ReplicaContext* current_sharing = nullptr;

// The last cross-entropy that was computed. Holding it keeps another tensor from taking its
// address.
struct NotedLoss {
  at::Tensor value;
  at::Tensor count;              // undefined for a sum
  std::optional<uint64_t> node;  // its number in autograd's graph
};
thread_local NotedLoss noted;

// Whether it is that node's result times constants, as when gradients are accumulated.
bool is_multiple_of(const at::Tensor& loss, std::optional<uint64_t> wanted) {
  const torch::autograd::Node* node = loss.grad_fn().get();
  while (node != nullptr && node->sequence_nr() != wanted) {
    const auto& edges = node->next_edges();
    const bool scales = node->name().starts_with("MulBackward") ||
                        (node->name().starts_with("DivBackward") && edges.front().is_valid());
    if (!scales || std::ranges::count_if(edges, &torch::autograd::Edge::is_valid) != 1)
      return false;
    node = std::ranges::find_if(edges, &torch::autograd::Edge::is_valid)->function.get();
  }
  return node != nullptr;
}

at::Tensor batch_norm(const at::Tensor& x, Optional weight, Optional bias, Optional mean,
                      Optional variance, bool training, double momentum, double epsilon,
                      bool uses_cudnn) {
  const ReplicaContext* context = current_sharing;
  // On one GPU cuDNN's is faster, unless a channel has a single value, which it cannot take.
  const bool is_ours = training && context != nullptr && x.dim() > 1 &&
                       (context->group != nullptr || x.numel() == x.size(1) || x.is_cpu());
  if (!is_ours)
    return library::batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon,
                               uses_cudnn);
  const at::Tensor none;
  return normalize_batch(x, {weight.value_or(none), bias.value_or(none), mean.value_or(none),
                             variance.value_or(none), 1 - momentum, epsilon});
}

// LibTorch implements this as a batch normalisation in which each sample's channels are separate
// ones.
at::Tensor instance_norm(const at::Tensor& x, Optional weight, Optional bias, Optional mean,
                         Optional variance, bool uses_input, double momentum, double epsilon,
                         bool uses_cudnn) {
  ReplicaContext* const outer = std::exchange(current_sharing, nullptr);
  const auto restore = c10::make_scope_exit([&] { current_sharing = outer; });
  return library::instance_norm(x, weight, bias, mean, variance, uses_input, momentum, epsilon,
                                uses_cudnn);
}

// A share with nothing to count has a mean of 0, where LibTorch's would be NaN.
template <typename Reduce>
at::Tensor noting_count(const at::Tensor& target, Optional weight, int64_t reduction,
                        const c10::SymInt& ignored, const Reduce& reduce) {
  if (current_sharing == nullptr || target.is_floating_point() || reduction == at::Reduction::None)
    return reduce(reduction);
  at::Tensor value = reduce(at::Reduction::Sum);
  at::Tensor count;
  if (reduction == at::Reduction::Mean) {
    const at::Tensor counts = target.ne(ignored.expect_int());
    const bool is_weighted = weight && weight->defined();
    count = (is_weighted ? weight->take(target.mul(counts).to(at::kLong)).mul(counts) : counts)
                .sum(at::kFloat);
    value = value.div(count.masked_fill(count.eq(0), 1));
  }
  noted = {value.detach(), count, std::nullopt};
  if (value.grad_fn()) noted.node = value.grad_fn()->sequence_nr();
  return value;
}

at::Tensor nll_loss(const at::Tensor& x, const at::Tensor& target, Optional weight,
                    int64_t reduction,
                    c10::SymInt ignored) {  // NOLINT(performance-*): the schema's
  return noting_count(target, weight, reduction, ignored, [&](int64_t how) {
    return library::nll_loss_nd_symint(x, target, weight, how, ignored);
  });
}

at::Tensor cross_entropy(const at::Tensor& x, const at::Tensor& target, Optional weight,
                         int64_t reduction, c10::SymInt ignored,
                         double smoothing) {  // NOLINT(performance-*)
  return noting_count(target, weight, reduction, ignored, [&](int64_t how) {
    return library::cross_entropy_loss_symint(x, target, weight, how, ignored, smoothing);
  });
}

}  // namespace

void take_over_operators() {
  static std::once_flag once;
  std::call_once(once, [] {
    // These are composite operators, which only a kernel for one back end's autograd key can
    // override.
    for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
      auto* kernels =
          new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);  // for good
      kernels->impl("batch_norm", batch_norm);
      kernels->impl("instance_norm", instance_norm);
      kernels->impl("nll_loss_nd", nll_loss);
      kernels->impl("cross_entropy_loss", cross_entropy);
      if (key != c10::DispatchKey::AutogradCPU) continue;
      kernels->impl("conv2d", fast_conv2d);
      kernels->impl("linear", fast_linear);
      kernels->impl("gru.input", fast_gru);
      kernels->impl("scaled_dot_product_attention", fast_attention);
    }
  });
}

ReplicaScope::ReplicaScope(ReplicaContext context)
    : context_(std::move(context)), outer_(std::exchange(current_sharing, &context_)) {}

ReplicaScope::~ReplicaScope() {
  current_sharing = outer_;
}

ReplicaContext* ReplicaScope::current() {
  return current_sharing;
}

at::Tensor normalize_batch(const at::Tensor& x, const Normalization& given) try {
  constexpr size_t kStatistics = 3;
  ReplicaContext alone;
  ReplicaContext& context = current_sharing != nullptr ? *current_sharing : alone;
  const int64_t channels = x.size(1);
  const bool is_channels_last = !x.is_contiguous() && x.movedim(1, -1).is_contiguous();
  const at::Tensor values = x.to(at::kFloat);
  const int64_t inner = is_channels_last ? 1 : element_count(x.sizes().slice(2).vec());
  const auto or_else = [&](const at::Tensor& vector, float value) {
    return vector.defined() ? vector : values.new_full({channels}, value);
  };

  OperationUse use{make_batch_normalization({.channels = channels,
                                             .inner = inner,
                                             .momentum = given.momentum,
                                             .epsilon = given.epsilon,
                                             .averages_unbiased = given.averages_unbiased})};
  if (is_channels_last) use.operation = std::make_shared<ChannelsLast>(use.operation);
  use.call.step.training = true;
  use.call.batch_group = context.group;
  use.has_samples = context.has_samples;
  use.state = {or_else(given.mean, 0), or_else(given.variance, 1)};
  if (const int64_t rows = values.numel() / (channels * inner); context.is_doubled) {
    use.more_inputs = {at::cat({values.new_ones({rows / 2}), values.new_zeros({rows - rows / 2})})};
  }
  Tensors* const known = context.statistics;
  const size_t first = std::exchange(context.next_statistic, context.next_statistic + kStatistics);
  const bool is_repeat = known != nullptr && first < known->size();
  if (is_repeat)
    use.call.statistics.assign(known->begin() + first, known->begin() + first + kStatistics);
  if (!is_repeat && context.group != nullptr && context.hook)
    context.hook(given.mean.defined() ? given.mean : or_else(given.weight, 1));

  at::Tensor y =
      apply_differentiably(use, values, {or_else(given.weight, 1), or_else(given.bias, 0)})
          .to(x.scalar_type());
  if (known != nullptr && !is_repeat)
    known->insert(known->end(), use.call.statistics.begin(), use.call.statistics.end());
  return y;
} catch (const Error&) {
  remember_current_exception();
  throw;
}

SumAndCount measure_loss(const at::Tensor& loss, int64_t samples, bool is_sum) {
  const NotedLoss last = std::exchange(noted, {});
  if (loss.numel() != 1 && (loss.dim() == 0 || loss.size(0) != samples)) {
    throw Error(Failure::user,
                "the loss has the shape {}; it must be one number, or have a row for each sample",
                format_shape(loss.sizes().vec()));
  }
  const at::Tensor value = loss.numel() == 1 ? loss.reshape({}) : loss.mean();
  const bool is_noted =
      last.value.defined() && last.value.const_data_ptr() == loss.const_data_ptr();
  if (last.count.defined() && (is_noted || (loss.numel() == 1 && is_multiple_of(loss, last.node))))
    return {value.mul(last.count), last.count};
  if (is_noted || is_sum) return {value, {}};
  return {value.mul(samples), value.new_full({}, samples, value.options().dtype(at::kFloat))};
}

}  // namespace abreast::engine
