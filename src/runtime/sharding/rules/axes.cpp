// Operators that work along some axes, and treat the positions on all others apart.

#include "runtime/sharding/operands.h"
#include "runtime/sharding/rule.h"

namespace abreast::engine::sharding {
namespace {

bool works_along_rows(const OpCall& call) {
  return (call.named_axes(call.rank()) >> call.axis() & 1) != 0;
}

// All the operands and the results have the same rank.
std::optional<Split> along(const OpCall& call) {
  if (works_along_rows(call)) return std::nullopt;
  return Split(call, {call.axis()}).cut_all(call.axis());
}

// Batches that are joined along their rows stay where they are, as groups.
std::optional<Split> concatenate(const OpCall& call) {
  Split split(call, {call.axis()});
  if (works_along_rows(call)) {
    int64_t size = 0;
    visit_tensors(call.arguments[0], [&](const at::Tensor& tensor) {
      size += tensor.dim() == call.rank() ? tensor.size(call.axis()) : 0;
    });
    split.groups = size / (call.placement->size() / call.placement->groups);
  }
  return split.cut_all(call.axis());
}

std::optional<Split> stack(const OpCall& call) {
  const int64_t added = c10::maybe_wrap_dim(call["dim"].toInt(), call.rank() + 1);
  return Split(call, {call.axis() + (added <= call.axis() ? 1 : 0)}).cut_all(call.axis());
}

std::optional<Split> repeat(const OpCall& call) {
  const std::vector<int64_t> repeats = call.arguments[1].toIntVector();
  const int64_t axis = std::ssize(repeats) + call.axis_from_end();
  if (std::ssize(repeats) < call.rank() || repeats[axis] == 0) return std::nullopt;
  Split split(call, {axis});
  split.groups = call.placement->groups * repeats[axis];
  return split.cut_all(call.axis());
}

// The gradient of a view that took a part of one axis, and dropped that axis if `drops`.
Rule of_view(bool drops) {
  return [drops](const OpCall& call) -> std::optional<Split> {
    const int64_t rank = std::ssize(call.arguments[1].toListRef());
    const int64_t along = c10::maybe_wrap_dim(call["dim"].toInt(), rank);
    const int64_t axis = call.axis() + (drops && along <= call.axis() ? 1 : 0);
    if (axis == along || axis >= rank) return std::nullopt;
    Split split(call, {axis});
    split.size = {1, static_cast<size_t>(axis)};
    return split.cut({0}, call.axis());
  };
}

// The operator works on as many of the last axes as `count` says.
Rule before_last(const std::function<int64_t(const OpCall&)>& count) {
  return [count](const OpCall& call) -> std::optional<Split> {
    if (-call.axis_from_end() <= count(call)) return std::nullopt;
    return Split(call, {call.axis()}).cut_all(call.axis());
  };
}

}  // namespace

void add_axis_rules(RuleTable& table) {
  table.add(
      "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data "
      "cumsum cumprod logcumsumexp _logcumsumexp sort topk flip roll glu glu_backward "
      "gather scatter scatter_add scatter_reduce slice_scatter _fft_r2c _fft_c2r _fft_c2c",
      along);
  table.add("cat", concatenate);
  table.add("stack", stack);
  table.add("repeat", repeat);
  table.add("slice_backward unfold_backward", of_view(/*drops=*/false));
  table.add("select_backward", of_view(/*drops=*/true));
  table.add("tril triu", before_last([](const OpCall&) { return 2; }));
  table.add("pixel_shuffle pixel_unshuffle", before_last([](const OpCall&) { return 3; }));
  table.add(
      "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
      "replication_pad2d replication_pad3d",
      before_last(
          [](const OpCall& call) { return std::ssize(call.arguments[1].toListRef()) / 2; }));
  table.add(
      "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward "
      "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
      before_last(
          [](const OpCall& call) { return std::ssize(call.arguments[2].toListRef()) / 2; }));
  table.selecting("cat");
}

}  // namespace abreast::engine::sharding
