#include "runtime/sharding/shard_call.h"

#include <ATen/ExpandUtils.h>

#include "runtime/sharding/operands.h"
#include "runtime/sharding/pooled_tensor.h"

namespace abreast::engine::sharding {
namespace {

struct Operand {
  size_t argument;
  at::Tensor tensor;
  bool is_written;
  at::Tensor part;  // what stands for it on this rank
};

// The operands that meet element by element: an operator's, or one item of each of its lists.
struct OperandSet {
  c10::SmallVector<Operand, 6> operands;
  at::Tensor lead;  // whose elements the others follow; undefined if none is pooled
};

std::vector<OperandSet> sets_of(const Operator& op, std::span<const c10::IValue> arguments) {
  const bool has_lists = is_tensor_list(arguments[0]);
  std::vector<OperandSet> sets(has_lists ? arguments[0].toListRef().size() : 1);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (has_lists != is_tensor_list(arguments[i])) continue;
    if (has_lists && arguments[i].toListRef().size() != sets.size()) return {};
    const bool writes = is_written(op.handle.schema().arguments()[i]);
    auto set = sets.begin();
    visit_tensors(arguments[i], [&](const at::Tensor& tensor) {
      set->operands.push_back({i, tensor, writes});
      if (is_pooled(tensor) && (writes || !set->lead.defined())) set->lead = tensor;
      ++set;
    });
  }
  return sets;
}

bool has_order_of(const at::Tensor& tensor, const at::Tensor& lead) {
  return tensor.sizes() == lead.sizes() &&
         (tensor.strides() == lead.strides() || (tensor.is_contiguous() && lead.is_contiguous()));
}

bool lies_as(const at::Tensor& tensor, const at::Tensor& lead) {
  return covers_storage(tensor) && has_order_of(tensor, lead) &&
         PooledStorage::of(tensor)->layout()->lies_as(*PooledStorage::of(lead)->layout());
}

bool can_run_on_shards(const OperandSet& set, bool is_of_lists) {
  const at::Tensor& lead = set.lead;
  if (!lead.defined()) return true;
  const bool writes = std::ranges::any_of(set.operands, &Operand::is_written);
  return covers_storage(lead) && std::ranges::all_of(set.operands, [&](const Operand& operand) {
           const at::Tensor& tensor = operand.tensor;
           if (lies_as(tensor, lead)) return true;
           // A fused optimizer may write to its counts of steps.
           if (tensor.dim() == 0) return !operand.is_written || (is_of_lists && !is_pooled(tensor));
           // A batch stays as it is, and the weight comes to it.
           if (operand.is_written || (placement_of(tensor) && !writes)) return false;
           return tensor.layout() == at::kStrided && !tensor.is_nested() &&
                  (lead.is_contiguous() ? at::is_expandable_to(tensor.sizes(), lead.sizes())
                                        : has_order_of(tensor, lead));
         });
}

// This rank's elements of an operand, as it is broadcast to the lead.
at::Tensor part_of(const Operand& operand, const at::Tensor& lead, std::string_view operation) {
  const at::Tensor& tensor = operand.tensor;
  if (lies_as(tensor, lead)) {
    PooledStorage& storage = *PooledStorage::of(tensor);
    return (operand.is_written ? storage.write() : storage.read()).to(lead.device());
  }
  if (tensor.dim() == 0) return whole(tensor, operation);
  if (is_partial(tensor) && tensor.sizes() == lead.sizes() && lead.is_contiguous()) {
    const at::Tensor sum = pooled_zeros_like(lead, tensor.scalar_type());
    accumulate(sum, tensor);
    return PooledStorage::of(sum)->read();
  }
  const Range own = PooledStorage::of(lead)->layout()->own();
  const at::Tensor all = whole(tensor, operation).expand(lead.sizes());
  if (has_order_of(all, lead)) return elements_of(all.as_strided({all.numel()}, {1}), 0, own);
  const int64_t row = lead.numel() / lead.size(0);
  const int64_t first = own.begin / row;
  return elements_of(all.slice(0, first, divide_up(own.end, row)).reshape(-1), first * row, own);
}

// A result must be dense, in the lead's order and on its device.
bool keeps_layout(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments,
                  const at::Tensor& lead) {
  const OpCall call{schema, arguments, 0, lead};
  if ((call["device"].isDevice() && call["device"].toDevice().type() != lead.device().type()) ||
      (call["layout"].isInt() && call["layout"].toLayout() != at::kStrided) ||
      (call["pin_memory"].isBool() && call["pin_memory"].toBool())) {
    return false;
  }
  if (!call["memory_format"].isInt()) return true;
  const at::MemoryFormat format = call["memory_format"].toMemoryFormat();
  if (format != at::MemoryFormat::Preserve && !lead.is_contiguous(format)) return false;
  arguments[*call.find("memory_format")] = at::MemoryFormat::Preserve;
  return true;
}

void put_parts(std::vector<OperandSet>& sets, std::span<c10::IValue> arguments,
               std::string_view operation) {
  std::map<size_t, c10::List<at::Tensor>> lists;
  for (auto& [operands, lead] : sets) {
    for (Operand& operand : operands) {
      operand.part = lead.defined() ? part_of(operand, lead, operation) : operand.tensor;
      lists[operand.argument].push_back(operand.part);
    }
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!lists.contains(i)) {
      arguments[i] =
          map_tensors(arguments[i], [&](const at::Tensor& x) { return whole(x, operation); });
    } else {
      arguments[i] = arguments[i].isList() ? c10::IValue(lists[i]) : c10::IValue(lists[i].get(0));
    }
  }
}

at::Tensor result_of(const Operator& op, const OperandSet& set, const at::Tensor& part) {
  for (const Operand& operand : set.operands) {
    if (operand.is_written && part.is_same(operand.part)) return operand.tensor;
  }
  if (!set.lead.defined()) return part;
  const ShardLayout& layout = *PooledStorage::of(set.lead)->layout();
  return pooled_like(set.lead, op.pooled_rule == PooledRule::copy ? layout.home_for_copy(part)
                                                                  : part.contiguous());
}

bool waits_on_host(const Operand& operand) {
  return is_pooled(operand.tensor) && PooledStorage::of(operand.tensor)->is_on_host();
}

}  // namespace

bool run_on_shards(const Operator& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.handle.schema();
  const auto arguments = std::span(stack).last(schema.arguments().size());
  const size_t first = stack.size() - arguments.size();
  const bool has_lists = is_tensor_list(arguments[0]);
  std::vector<OperandSet> sets = sets_of(op, arguments);
  // The device has room for only one set of what waits on the host.
  const auto can_run = [&](const OperandSet& set) {
    return can_run_on_shards(set, has_lists) &&
           (sets.size() == 1 || std::ranges::none_of(set.operands, waits_on_host));
  };
  if (sets.empty() || !std::ranges::all_of(sets, can_run)) return false;
  if (!has_lists && !keeps_layout(schema, arguments, sets[0].lead)) return false;

  put_parts(sets, arguments, op.name);
  op.handle.callBoxed(stack);
  for (const OperandSet& set : sets) {
    for (const Operand& operand : set.operands) {
      if (operand.is_written && waits_on_host(operand))
        PooledStorage::of(operand.tensor)->write().copy_(operand.part);
    }
  }
  for (c10::IValue& result : std::span(stack).subspan(first)) {
    auto set = sets.begin();
    result =
        map_tensors(result, [&](const at::Tensor& part) { return result_of(op, *set++, part); });
  }
  return true;
}

}  // namespace abreast::engine::sharding
