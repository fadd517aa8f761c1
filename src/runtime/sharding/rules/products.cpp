// Matrix products. Where the rows are what is summed over, as in a weight's gradient, the result is
// a partial sum.

#include "runtime/sharding/rule.h"
#include "runtime/sharding/work_meter.h"

namespace abreast::engine::sharding {
namespace {

// The two matrices are the arguments from `left` on, and anything before them is added.
Rule matrix_product(size_t left) {
  return [left](const OpCall& call) -> std::optional<Split> {
    if (call.lead < left) return std::nullopt;
    const size_t right = left + 1;
    const int64_t rank = call.tensor_at(left).dim();
    const int64_t axis = call.axis();
    const int64_t inner = call.lead == left ? rank - 1 : rank - 2;
    if (axis == inner) {
      Split split(call, {Split::kPartial});
      if (left > 0) split.cut({0}, Split::kPartial);
      return split.cut({left}, rank - 1).cut({right}, rank - 2);
    }
    Split split(call, {axis});
    if (left > 0) split.cut({0}, axis - rank);
    return axis < rank - 2 ? split.cut({left, right}, axis) : split.cut({call.lead}, axis);
  };
}

std::optional<Split> matrix_by_vector(const OpCall& call) {
  if (call.lead == 0 && call.axis() == 0) return Split(call, {0}).cut({0}, 0);
  return Split(call, {Split::kPartial}).cut({0}, 1).cut({1}, 0);
}

// The experts of a mixture each take a run of the rows, and `offs` says where each run ends.
std::optional<Results> grouped_product(const OpCall& call) {
  const at::Tensor& left = call.tensor_at(0);
  const at::Tensor& right = call.tensor_at(1);
  if (!call.placement || call.lead > 1 || call.placement->groups > 1 || left.dim() != 2 ||
      !call["offs"].isTensor() || call["bias"].isTensor()) {
    return std::nullopt;
  }
  const bool sums_rows = right.dim() == 2;
  const Placement lefts = call.placement->on_axis(sums_rows ? 1 : 0);
  const Partition& partition = *lefts.partition;
  // The kernel needs aligned strides, which a run of the columns has only if they are outermost.
  if (call.axis() != (call.lead == 0 ? lefts.axis : 0) || (call.lead == 1 && !sums_rows) ||
      left.stride(1 - lefts.axis) != 1 || (sums_rows && right.stride(1) != 1) ||
      std::ranges::any_of(partition.rows(), [](Range rows) { return rows.size() < 2; })) {
    return std::nullopt;
  }
  constexpr std::string_view kName = "_grouped_mm";
  Results arguments(call.arguments.begin(), call.arguments.end());
  arguments[0] = local_rows(left, lefts, kName);
  arguments[1] = sums_rows ? local_rows(right, lefts.on_axis(0), kName) : whole(right, kName);
  arguments[2] = whole(call["offs"].toTensor(), kName)
                     .sub(partition.own().begin * lefts.unit)
                     .clamp_(0, lefts.local_size());
  const DividedWork counted(partition);
  const at::Tensor result = call_again(call, std::move(arguments)).front().toTensor();
  return Results{sums_rows ? make_partial(result.contiguous(), lefts.partition)
                           : from_local(result, lefts)};
}

}  // namespace

void add_product_rules(RuleTable& table) {
  table.add("mm bmm", matrix_product(0));
  table.add("addmm baddbmm", matrix_product(1));
  table.add("mv", matrix_by_vector);
  table.add("dot", [](const OpCall& call) { return Split(call, {Split::kPartial}).cut_all(0); });
  table.decompose("_grouped_mm", grouped_product);
  table.costly("mm bmm addmm baddbmm _grouped_mm");
}

}  // namespace abreast::engine::sharding
