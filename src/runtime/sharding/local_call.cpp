#include "runtime/sharding/local_call.h"

#include <ATen/ops/zeros_like.h>

#include "runtime/sharding/operands.h"
#include "runtime/sharding/work_meter.h"

namespace abreast::engine::sharding {
namespace {

using Stack = torch::jit::Stack;

std::span<c10::IValue> arguments_of(const Operator& op, Stack& stack) {
  return std::span(stack).last(op.handle.schema().arguments().size());
}

at::Tensor term_or_zeros(const at::Tensor& tensor, const Partition& partition,
                         std::string_view operation) {
  if (at::Tensor term = local_term(tensor, partition, operation); term.defined()) return term;
  at::Tensor zeros = at::zeros_like(whole(tensor, operation));
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
    zeros.unsafeGetTensorImpl()->set_wrapped_number(true);
  return zeros;
}

// Many of autograd's formulas write into zeros that they have just made. Nothing else can see such
// a tensor, so it can become sharded or partial, where any other would need its operands gathered.
bool is_scratch(const at::Tensor& tensor) {
  return is_in_backward() && tensor.layout() == at::kStrided && tensor.storage().use_count() == 1 &&
         tensor.storage().resizable() && tensor.is_contiguous() && !tensor.is_view();
}

// Rewrites an operator's arguments for some number of rows, and its results for the whole batch.
class RowCall {
 public:
  RowCall(const Operator& op, const Placement& placement, const Split& split)
      : op_(op), lead_(placement), partition_(*placement.partition), split_(split) {}

  bool fits(std::span<const c10::IValue> arguments) const {
    bool fits = true;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!is_axis(split_.cuts[i])) continue;
      visit_tensors(arguments[i], [&](const at::Tensor& tensor) {
        fits &= tensor.layout() == at::kStrided &&
                (placement_for(tensor, split_.cuts[i]) || is_broadcast(tensor, split_.cuts[i]));
      });
    }
    return fits;
  }

  // Returns false if the first argument cannot take the result.
  bool prepare_destination(const at::Tensor& self) const {
    if (split_.result(0) == Split::kPartial) {
      if (!is_scratch(self)) return false;
      const at::Tensor term = term_or_zeros(self, partition_, op_.name).variable_data();
      return adopt(self, make_partial(term, lead_.partition));
    }
    const std::optional<Placement> wanted = placement_for(self, split_.cuts[0]);
    if (!wanted || !is_whole(self)) return wanted && placement_of(self) == wanted;
    return is_scratch(self) &&
           adopt(self, from_local(local_rows(self, *wanted, "").clone(), *wanted));
  }

  void run(Stack& stack) const {
    const std::span<c10::IValue> arguments = arguments_of(op_, stack);
    const size_t first = stack.size() - arguments.size();
    const int64_t rows = partition_.own().size();
    const c10::IValue self = op_.is_in_place ? arguments[0] : c10::IValue();
    const bool needs_model = !op_.is_in_place && (rows == 0 || is_ambiguous(arguments));
    Stack model = needs_model ? run_on_stand_ins(arguments) : Stack();
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& x) { return operand(x, i); });
    }
    if (rows > 0) {
      resize(arguments, rows);
      const DividedWork counted(partition_);
      op_.handle.callBoxed(stack);
    }
    if (op_.is_in_place) {
      stack.resize(first);
      stack.push_back(self);
      return;
    }
    if (needs_model) follow_model(model, stack, first);
    for (size_t i = first; i < stack.size(); ++i) {
      if (stack[i].isTensor() && stack[i].toTensor().defined())
        stack[i] = result(stack[i].toTensor(), split_.result(i - first), needs_model);
    }
  }

 private:
  // With fewer rows than this, a result's strides do not say where the sharded axis lies in memory.
  // And with none, many kernels throw.
  static constexpr int64_t kModelRows = 2;

  static bool is_axis(int64_t cut) { return cut != Split::kWhole && cut != Split::kPartial; }
  double share_of(int64_t rows) const {
    return static_cast<double>(rows) / static_cast<double>(partition_.size());
  }

  static bool adopt(const at::Tensor& self, const at::Tensor& value) {
    self.unsafeGetTensorImpl()->shallow_copy_from(value.getIntrusivePtr());
    return true;
  }

  // cat() skips an empty vector, whatever the other operands' shapes.
  static bool is_broadcast(const at::Tensor& tensor, int64_t cut) {
    return (cut < 0 && (tensor.dim() < -cut || tensor.size(cut) == 1)) ||
           (tensor.dim() == 1 && tensor.numel() == 0);
  }

  std::optional<Placement> placement_for(const at::Tensor& tensor, int64_t cut) const {
    const int64_t axis = cut < 0 ? cut + tensor.dim() : cut;
    if (!is_axis(cut) || axis < 0 || axis >= tensor.dim()) return std::nullopt;
    Placement placement = lead_.on_axis(axis);
    if (split_.groups) placement.groups = tensor.size(axis) / (partition_.size() * lead_.unit);
    if (placement.groups == 0 || placement.size() != tensor.size(axis)) return std::nullopt;
    return placement;
  }

  at::Tensor operand(const at::Tensor& tensor, size_t index) const {
    const int64_t cut = split_.cuts[index];
    if (cut == Split::kPartial) return term_or_zeros(tensor, partition_, op_.name);
    const std::optional<Placement> placement = placement_for(tensor, cut);
    return placement ? local_rows(tensor, *placement, op_.name) : whole(tensor, op_.name);
  }

  void resize(std::span<c10::IValue> arguments, int64_t rows) const {
    if (!split_.size) return;
    c10::IValue& argument = arguments[split_.size->argument];
    if (argument.isInt()) {
      argument = argument.toInt() / partition_.size() * rows;
      return;
    }
    std::vector<int64_t> sizes = argument.toIntVector();
    sizes[split_.size->item] = sizes[split_.size->item] / partition_.size() * rows;
    argument = sizes;
  }

  // If the batch is outermost in every operand and first in every result, it stays outermost.
  bool is_ambiguous(std::span<const c10::IValue> arguments) const {
    if (partition_.own().size() * lead_.unit * split_.groups.value_or(lead_.groups) > 1)
      return false;
    bool is_outermost = std::ranges::all_of(split_.results, [](int64_t axis) { return axis <= 0; });
    for (size_t i = 0; i < arguments.size(); ++i) {
      visit_tensors(arguments[i], [&](const at::Tensor& tensor) {
        const std::optional<Placement> placement = placement_for(tensor, split_.cuts[i]);
        if (!placement || tensor.stride(placement->axis) == 0) return;
        is_outermost &= tensor.stride(placement->axis) == std::ranges::max(tensor.strides());
      });
    }
    return !is_outermost;
  }

  Stack run_on_stand_ins(std::span<const c10::IValue> arguments) const {
    Stack stack;
    for (size_t i = 0; i < arguments.size(); ++i) {
      stack.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        // This makes the collectives that the other ranks make, and in their order.
        at::Tensor own = operand(tensor, i);
        const std::optional<Placement> placement = placement_for(tensor, split_.cuts[i]);
        return placement ? stand_in_rows(tensor, *placement, kModelRows, split_.stand_in) : own;
      }));
    }
    resize(stack, kModelRows);
    const DividedWork counted(partition_.own().empty() ? 1 / share_of(kModelRows) : 0);
    op_.handle.callBoxed(stack);
    return stack;
  }

  // Puts this rank's results, if it has any, into tensors that are laid out as the model's.
  void follow_model(Stack& model, Stack& stack, size_t first) const {
    const bool has_rows = !partition_.own().empty();
    for (size_t i = 0; i < model.size(); ++i) {
      const int64_t axis = split_.result(i);
      const bool is_tensor = model[i].isTensor() && model[i].toTensor().defined();
      if (is_tensor && is_axis(axis) && model[i].toTensor().dim() > axis) {
        model[i] = result_like(model[i].toTensor(), axis,
                               has_rows ? weighted(stack[first + i].toTensor()) : at::Tensor());
      } else if (has_rows) {
        model[i] = stack[first + i];
      } else if (is_tensor && axis == Split::kPartial) {
        model[i].toTensor().zero_();
      }
    }
    stack.resize(first);
    std::ranges::move(model, std::back_inserter(stack));
  }

  Placement result_placement(const at::Tensor& local, int64_t axis, int64_t rows) const {
    const int64_t groups = split_.groups.value_or(lead_.groups);
    return {lead_.partition, axis, groups, local.size(axis) / (groups * rows)};
  }

  at::Tensor nothing_like(const at::Tensor& local, int64_t axis, int64_t rows) const {
    c10::DimVector sizes(local.sizes());
    sizes[axis] = sizes[axis] / rows * partition_.size();
    return local.new_empty(sizes);
  }

  at::Tensor result_like(const at::Tensor& model, int64_t axis, const at::Tensor& rows) const {
    if (model.numel() == 0) return nothing_like(model, axis, kModelRows);
    const Placement placement = result_placement(model, axis, kModelRows);
    at::Tensor result = sharded_like(model, placement, kModelRows);
    if (rows.defined()) local_rows(result, placement, "").copy_(rows);
    return result;
  }

  const at::Tensor& weighted(const at::Tensor& local) const {
    return split_.averages ? local.mul_(share_of(partition_.own().size())) : local;
  }

  at::Tensor result(const at::Tensor& local, int64_t axis, bool follows_model) const {
    if (axis == Split::kPartial) {
      const at::Tensor sum = make_partial(weighted(local).contiguous(), lead_.partition);
      return partition_.mesh().defers_sums || is_in_backward() ? sum : whole(sum, op_.name);
    }
    if (follows_model || axis == Split::kWhole || local.dim() <= axis) return local;
    const int64_t rows = partition_.own().size();
    if (local.numel() == 0) return nothing_like(local, axis, rows);
    return make_sharded(weighted(local), result_placement(local, axis, rows));
  }

  const Operator& op_;
  const Placement& lead_;
  const Partition& partition_;
  const Split& split_;
};

// An operator has written to `alias`, which it may also have resized or given other memory.
void follow_alias(const at::Tensor& tensor, const at::Tensor& alias) {
  ShardedStorage* storage = ShardedStorage::of(tensor);
  if (storage == nullptr) return;
  if (storage->is_whole()) storage->follow_memory();
  if (!alias.storage().is_alias_of(storage->memory().storage()) ||
      alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides() ||
      alias.storage_offset() != tensor.storage_offset()) {
    tensor.unsafeGetTensorImpl()->shallow_copy_from(alias.getIntrusivePtr());
  }
}

at::Tensor divided_again(const Operator& op, const at::Tensor& result, const Placement& lead) {
  if (result.is_nested() || result.is_meta() || result.is_quantized()) return result;
  if (result.dim() > lead.axis && result.size(lead.axis) == lead.size())
    return mark_rows(result, lead);
  if (!op.rules.selects_rows || result.dim() < 2 || result.size(0) < 2) return result;
  return mark_rows(result, {lead.partition->scaled_to(result.size(0))});
}

}  // namespace

Operator::Operator(const c10::OperatorHandle& op)
    : handle(op),
      name(op.schema().name()),
      rules(rule_table().find(op)),
      pooled_rule(pooled_rule_of(op)) {
  if (name.starts_with("aten::")) name.erase(0, name.rfind(':') + 1);
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const auto written = std::ranges::count_if(arguments, is_written);
  is_in_place = written == 1 && is_written(arguments[0]) && op.schema().returns().size() == 1;
  if (written > 0 && !is_in_place) rules = {.decompose = rules.decompose};
}

bool run_on_rows(const Operator& op, const Placement& placement, const Split& split, Stack& stack) {
  const RowCall call(op, placement, split);
  const std::span<c10::IValue> arguments = arguments_of(op, stack);
  if (!call.fits(arguments)) return false;
  if (op.is_in_place && !call.prepare_destination(arguments[0].toTensor())) return false;
  call.run(stack);
  return true;
}

bool run_on_terms(const Operator& op, const PartitionPtr& partition, Stack& stack) {
  const std::span<c10::IValue> arguments = arguments_of(op, stack);
  const Linearity& linearity = op.rules.linearity;
  const auto is_among = [](const std::vector<size_t>& indices, size_t index) {
    return std::ranges::find(indices, index) != indices.end();
  };
  bool is_linear = !op.is_in_place || is_partial(arguments[0].toTensor());
  int factors = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_term = is_among(linearity.terms, i);
    if (is_term && arguments[i].isScalar()) is_linear &= arguments[i].toScalar().equal(0);
    visit_tensors(arguments[i], [&](const at::Tensor& tensor) {
      is_linear &= tensor.layout() == at::kStrided;
      if (!is_partial(tensor) || is_term) return;
      is_linear &= is_among(linearity.factors, i) && ++factors == 1;
    });
  }
  // Rounding, and a cast to integers, are not linear.
  const c10::FunctionSchema& schema = op.handle.schema();
  if (const auto mode = schema.argumentIndexWithName("rounding_mode"))
    is_linear &= arguments[*mode].isNone();
  if (const auto type = schema.argumentIndexWithName("dtype"); type && arguments[*type].isInt())
    is_linear &= c10::isFloatingType(arguments[*type].toScalarType());
  if (op.is_in_place) is_linear &= arguments[0].toTensor().is_floating_point();
  if (!is_linear) return false;

  const c10::IValue self = op.is_in_place ? arguments[0] : c10::IValue();
  const size_t first = stack.size() - arguments.size();
  for (size_t i = 0; i < arguments.size(); ++i) {
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      return is_among(linearity.terms, i) || is_partial(tensor)
                 ? term_or_zeros(tensor, *partition, op.name)
                 : whole(tensor, op.name);
    });
  }
  op.handle.callBoxed(stack);
  for (c10::IValue& result : std::span(stack).subspan(first)) {
    result = op.is_in_place ? self : map_tensors(result, [&](const at::Tensor& term) {
      return make_partial(term, partition);
    });
  }
  return true;
}

void run_whole(const Operator& op, const std::optional<Placement>& placement, Stack& stack) {
  const c10::FunctionSchema& schema = op.handle.schema();
  const std::span<c10::IValue> arguments = arguments_of(op, stack);
  const size_t first = stack.size() - arguments.size();
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (!is_written(schema.arguments()[i])) return whole(tensor, op.name);
      // An empty tensor that is to be resized needs the memory too.
      if (ShardedStorage* storage = ShardedStorage::of(tensor)) storage->make_whole(op.name);
      return written.emplace_back(tensor, whole(tensor, op.name)).second;
    });
  }
  op.handle.callBoxed(stack);
  for (const auto& [tensor, alias] : written) follow_alias(tensor, alias);
  for (c10::IValue& result : std::span(stack).subspan(first)) {
    result = map_tensors(result, [&](const at::Tensor& made) {
      for (const auto& [tensor, alias] : written) {
        if (made.is_same(alias)) return tensor;
      }
      return placement ? divided_again(op, made, *placement) : made;
    });
  }
}

}  // namespace abreast::engine::sharding
