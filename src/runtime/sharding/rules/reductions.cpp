// Reductions. One over other axes is local, and one over the rows is a partial sum where it can be.

#include <bit>

#include "runtime/sharding/rule.h"

namespace abreast::engine::sharding {
namespace {

bool reduces_rows(const OpCall& call) {
  return (call.named_axes(call.rank()) >> call.axis() & 1) != 0;
}

bool keeps_axes(const OpCall& call) {
  return call["keepdim"].isBool() && call["keepdim"].toBool();
}

std::vector<int64_t> axes_in(uint64_t mask) {
  std::vector<int64_t> axes;
  for (; mask != 0; mask &= mask - 1) axes.push_back(std::countr_zero(mask));
  return axes;
}

std::optional<Split> within_rows(const OpCall& call) {
  if (reduces_rows(call)) return std::nullopt;
  const uint64_t before = call.named_axes(call.rank()) & ((uint64_t{1} << call.axis()) - 1);
  return Split(call, {call.axis() - (keeps_axes(call) ? 0 : std::popcount(before))})
      .cut({0}, call.axis());
}

Rule summing(bool averages) {
  return [averages](const OpCall& call) -> std::optional<Split> {
    if (!reduces_rows(call)) return within_rows(call);
    if (call["dtype"] == c10::IValue(at::kBool)) return std::nullopt;
    Split split(call, {Split::kPartial});
    split.averages = averages;
    return split.cut({0}, call.axis());
  };
}

using Reduce = std::function<at::Tensor(const OpCall&, const at::Tensor&, at::IntArrayRef axes)>;

// Reduces the other axes first, so that only a value for each row is gathered.
Decomposition in_two_stages(const Reduce& first) {
  return [first](const OpCall& call) -> std::optional<Results> {
    if (!call.placement || !reduces_rows(call) || call.schema.returns().size() > 1) {
      return std::nullopt;
    }
    std::vector<int64_t> others = axes_in(call.named_axes(call.rank()));
    std::erase_if(others,
                  [&](int64_t axis) { return axis == call.axis() || call.tensor.size(axis) == 1; });
    const at::Tensor rows = others.empty() ? at::Tensor() : first(call, call.tensor, others);
    if (!rows.defined()) return std::nullopt;
    Results arguments(call.arguments.begin(), call.arguments.end());
    arguments[0] = rows;
    return call_again(call, std::move(arguments));
  };
}

at::Tensor norm_of(const OpCall& call, const at::Tensor& x, at::IntArrayRef axes) {
  const c10::Scalar order = call["ord"].toScalar();
  if (order.equal(0) || x.is_complex() || !call["dtype"].isNone()) return {};
  Results arguments(call.arguments.begin(), call.arguments.end());
  arguments[2] = axes.vec();
  arguments[3] = true;
  return call_again(call, std::move(arguments)).front().toTensor();
}

std::optional<Results> least_and_most(const OpCall& call) {
  if (!call.placement || !reduces_rows(call)) return std::nullopt;
  const std::vector<int64_t> axes = axes_in(call.named_axes(call.rank()));
  return Results{call.tensor.amin(axes, keeps_axes(call)),
                 call.tensor.amax(axes, keeps_axes(call))};
}

// The deviations are from the whole batch's mean, so nothing cancels.
std::optional<Results> variance(const OpCall& call) {
  const at::Tensor& x = call.tensor;
  if (!call.placement || !reduces_rows(call) ||
      (x.scalar_type() != at::kFloat && x.scalar_type() != at::kDouble)) {
    return std::nullopt;
  }
  const std::vector<int64_t> axes = axes_in(call.named_axes(x.dim()));
  const at::Tensor mean = whole(x.mean(axes, /*keepdim=*/true), "var");
  const double correction =
      call["correction"].isNone() ? 1 : call["correction"].toScalar().toDouble();
  const double count = static_cast<double>(x.numel()) / static_cast<double>(mean.numel());
  at::Tensor spread = whole(x.sub(mean).square().sum(axes, keeps_axes(call)), "var")
                          .div(std::max(0.0, count - correction));
  if (call.schema.name().starts_with("aten::std")) spread = spread.sqrt();
  if (call.schema.returns().size() == 1) return Results{spread};
  return Results{spread, mean.reshape(spread.sizes()).clone()};
}

}  // namespace

void add_reduction_rules(RuleTable& table) {
  table.add("sum nansum", summing(/*averages=*/false));
  table.add("mean", summing(/*averages=*/true));
  table.add(
      "amax amin max min aminmax argmax argmin all any prod logsumexp linalg_vector_norm norm "
      "var std var_mean std_mean count_nonzero median kthvalue",
      within_rows);
  table.decompose("var std var_mean std_mean", variance);
  table.decompose("aminmax", least_and_most);
  table.decompose("linalg_vector_norm", in_two_stages(norm_of));
  using Axes = at::IntArrayRef;
  table.decompose("max amax", in_two_stages([](auto&, const at::Tensor& x, Axes axes) {
                    return x.amax(axes, /*keepdim=*/true);
                  }));
  table.decompose("min amin", in_two_stages([](auto&, const at::Tensor& x, Axes axes) {
                    return x.amin(axes, /*keepdim=*/true);
                  }));
  table.decompose("any _is_any_true", in_two_stages([](auto&, const at::Tensor& x, Axes axes) {
                    return x.any(axes, /*keepdim=*/true);
                  }));
  table.decompose("all _is_all_true", in_two_stages([](auto&, const at::Tensor& x, Axes axes) {
                    return x.all(axes, /*keepdim=*/true);
                  }));
  table.decompose("logsumexp", in_two_stages([](auto&, const at::Tensor& x, Axes axes) {
                    return x.logsumexp(axes, /*keepdim=*/true);
                  }));
}

}  // namespace abreast::engine::sharding
