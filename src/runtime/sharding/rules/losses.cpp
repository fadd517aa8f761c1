// Losses that take a `reduction`.

#include <ATen/core/Reduction.h>

#include "runtime/sharding/rule.h"

namespace abreast::engine::sharding {
namespace {

int64_t reduction_of(const OpCall& call) {
  return call["reduction"].toInt();
}

Rule elementwise_loss(bool is_backward) {
  return [is_backward](const OpCall& call) {
    Split split = *pointwise(call);
    if (!is_backward && reduction_of(call) != at::Reduction::None)
      split.results = {Split::kPartial};
    split.averages = reduction_of(call) == at::Reduction::Mean;
    return split;
  };
}

// The classes are the input's second axis, which the target lacks.
std::optional<int64_t> target_axis(const OpCall& call, size_t input) {
  if (call.tensor_at(input).dim() < 2 || call.lead > input + 1) return std::nullopt;
  if (call.lead != input || call.axis() == 0) return call.axis();
  return call.axis() > 1 ? std::optional(call.axis() - 1) : std::nullopt;
}

Split cut_by_target(const OpCall& call, size_t input, int64_t axis) {
  return Split(call, {}).cut({input}, axis == 0 ? 0 : axis + 1).cut({input + 1}, axis);
}

std::optional<Split> likelihood(const OpCall& call) {
  const std::optional<int64_t> axis = target_axis(call, 0);
  if (!axis || reduction_of(call) == at::Reduction::Mean) return std::nullopt;
  Split split = cut_by_target(call, 0, *axis);
  split.results = {Split::kPartial};
  if (reduction_of(call) == at::Reduction::None) split.results = {*axis, Split::kWhole};
  return split;
}

std::optional<Split> likelihood_backward(const OpCall& call) {
  const std::optional<int64_t> axis = target_axis(call, 1);
  if (!axis) return std::nullopt;
  Split split = cut_by_target(call, 1, *axis);
  split.results = {split.cuts[1]};
  return reduction_of(call) == at::Reduction::None ? split.cut({0}, *axis) : split;
}

// The mean is over the targets that count. If every rank has all of them, the loss stays a partial
// sum, and micro-batches need not wait for each other.
std::optional<Results> mean_likelihood(const OpCall& call) {
  if (!call.placement || reduction_of(call) != at::Reduction::Mean || !target_axis(call, 0))
    return std::nullopt;
  Results arguments(call.arguments.begin(), call.arguments.end());
  arguments[*call.find("reduction")] = static_cast<int64_t>(at::Reduction::Sum);
  const Results sums = call_again(call, std::move(arguments));
  at::Tensor count = sums[1].toTensor();
  if (is_partial(count) && is_whole(call.tensor_at(1))) {
    const at::Tensor target = whole(call.tensor_at(1), "");
    at::Tensor counted = target.ne(call["ignore_index"].toInt());
    if (call["weight"].isTensor() && call["weight"].toTensor().defined())
      counted = call["weight"].toTensor().take(target.mul(counted).to(at::kLong)).mul(counted);
    count = counted.sum(count.scalar_type());
  }
  count = whole(count, "nll_loss");
  return Results{sums[0].toTensor().div(count), count};
}

}  // namespace

void add_loss_rules(RuleTable& table) {
  for (const std::string name :
       {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"}) {
    table.add(name, elementwise_loss(/*is_backward=*/false));
    table.add(name + "_backward", elementwise_loss(/*is_backward=*/true));
  }
  table.add("binary_cross_entropy_with_logits", elementwise_loss(/*is_backward=*/false));
  table.add("nll_loss_forward nll_loss2d_forward", likelihood);
  table.decompose("nll_loss_forward nll_loss2d_forward", mean_likelihood);
  table.add("nll_loss_backward nll_loss2d_backward", likelihood_backward);
}

}  // namespace abreast::engine::sharding
