// Operators whose every result depends only on the operands' values at the same place.

#include "runtime/sharding/rule.h"

namespace abreast::engine::sharding {

std::optional<Split> pointwise(const OpCall& call) {
  int64_t rank = 0;
  for (const c10::IValue& argument : call.arguments) {
    if (argument.isTensor()) rank = std::max(rank, argument.toTensor().dim());
  }
  Split split(call, {rank + call.axis_from_end()});
  split.stand_in = 1;  // which an integer may be divided by
  return split.cut_all(call.axis_from_end());
}

void add_pointwise_rules(RuleTable& table) {
  // LibTorch does not tag these as pointwise, or not in all their forms.
  table.add(
      "_to_copy copy fill zero masked_fill where floor_divide complex polar abs conj_physical "
      "eq ne lt le gt ge __lshift__ __rshift__ __ilshift__ __irshift__ rsub xlogy "
      "elu celu gelu hardtanh hardsigmoid hardswish leaky_relu mish relu silu threshold "
      "_prelu_kernel _prelu_kernel_backward elu_backward hardshrink_backward hardsigmoid_backward "
      "hardswish_backward hardtanh_backward leaky_relu_backward mish_backward softplus_backward "
      "softshrink_backward",
      pointwise);
  // The buffer is as large as the input on a CPU, and empty on a GPU.
  table.add("log_sigmoid_forward log_sigmoid_backward", [](const OpCall& call) {
    Split split = *pointwise(call);
    if (!call.tensor.is_cpu()) split.results.push_back(Split::kWhole);
    return split;
  });
  table.add("bucketize", [](const OpCall& call) -> std::optional<Split> {
    if (call.lead != 0) return std::nullopt;
    return Split(call, {call.axis()}).cut({0}, call.axis());
  });
}

}  // namespace abreast::engine::sharding
