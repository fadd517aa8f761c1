#include "runtime/sharding/pooled_call.h"

#include <ATen/ops/empty.h>

#include <map>
#include <set>

#include "runtime/sharding/host_copy.h"
#include "runtime/sharding/operands.h"
#include "runtime/sharding/pieces.h"
#include "runtime/sharding/pool.h"
#include "runtime/sharding/shard_call.h"

namespace abreast::engine::sharding {
namespace {

using Values = std::span<const c10::IValue>;

constexpr std::string_view kUnscale = "_amp_foreach_non_finite_check_and_unscale_";

// A cast of a parameter needs no memory, and a copy to the host none of the process's own.
at::Tensor converted(const OpCall& call) {
  const at::Tensor& self = call.tensor;
  const c10::IValue& format = call["memory_format"];
  if (!covers_storage(self) ||
      (format.isInt() && format != c10::IValue(at::MemoryFormat::Preserve)))
    return {};
  PooledStorage& storage = *PooledStorage::of(self);
  const auto type = call["dtype"].toOptional<at::ScalarType>().value_or(self.scalar_type());
  const auto device = call["device"].toOptional<c10::Device>().value_or(self.device());
  if (device.type() != self.device().type())
    return device.is_cpu() ? view_of_copy(self, map_host_copy(storage)).to(type) : at::Tensor();
  return storage.is_parameter() && type != self.scalar_type() ? lazy_cast(self, type)
                                                              : at::Tensor();
}

at::Tensor in_pieces(const std::string& name, Values given) {
  const auto tensor = [&](size_t index) { return given[index].toTensor(); };
  if (name == "embedding") {
    const bool applies = is_used_in_pieces(tensor(0)) && tensor(0).is_contiguous();
    return applies ? embedding_in_pieces(tensor(0), tensor(1)) : at::Tensor();
  }
  const bool adds = name == "addmm";
  const at::Tensor left = tensor(adds ? 1 : 0);
  const at::Tensor right = tensor(adds ? 2 : 1);
  if (left.dim() != 2 || right.dim() != 2 || left.size(1) != right.size(0) ||
      (adds && !(given[3].toScalar().equal(1) && given[4].toScalar().equal(1)))) {
    return {};
  }
  at::Tensor product;
  if (is_used_in_pieces(right) && !is_pooled(left)) product = product_in_pieces(left, right);
  if (is_used_in_pieces(left) && !is_pooled(right))
    product = product_in_pieces(right.t(), left.t()).t().contiguous();
  return adds && product.defined() ? product.add(whole(tensor(0), name)) : product;
}

// Each item then takes its own way, and only one is gathered at a time.
void run_item_by_item(const Operator& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.handle.schema();
  const torch::jit::Stack arguments = torch::jit::pop(stack, schema.arguments().size());
  std::vector<std::vector<at::Tensor>> results(schema.returns().size());
  for (int64_t item = 0; item < std::ssize(arguments[0].toListRef()); ++item) {
    torch::jit::Stack own = arguments;
    for (size_t i = 0; i < own.size(); ++i) {
      if (own[i].isTensor() && schema.arguments()[i].name() == "scalars")
        own[i] = own[i].toTensor().narrow(0, item, 1);
      if (!own[i].isList() || own[i].toListRef().empty()) continue;
      c10::impl::GenericList one(own[i].toList().elementType());
      one.push_back(own[i].toListRef().at(item));
      own[i] = one;
    }
    op.handle.callBoxed(own);
    for (size_t i = 0; i < own.size(); ++i) results[i].push_back(own[i].toTensorVector().front());
  }
  stack.insert(stack.end(), results.begin(), results.end());
}

// Every rank must skip the step if any has a gradient that is not finite.
void agree_on_overflow(const Pool& pool, const at::Tensor& found) {
  if (pool.options().group == nullptr) return;
  pool.before_collective("GradScaler", std::nullopt);
  pool.options().group->all_reduce(found).wait();
  found.clamp_max_(1);
}

class GatheredCall {
 public:
  GatheredCall(const Operator& op, Values arguments) : op_(op) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      visit_tensors(arguments[i], [&](const at::Tensor& tensor) {
        if (is_pooled(tensor)) note(tensor, is_written(op.handle.schema().arguments()[i]));
      });
    }
  }

  void run(torch::jit::Stack& stack) {
    const c10::FunctionSchema& schema = op_.handle.schema();
    const size_t first = stack.size() - schema.arguments().size();
    for (Copy& copy : copies_) {
      Pool& pool = copy.storage->pool();
      copy.values = copy.is_written ? pool.gather_now(*copy.storage, copy.span, op_.name)
                                    : pool.gather(*copy.storage, copy.span, op_.name);
    }
    std::vector<std::pair<at::Tensor, at::Tensor>> written;
    for (size_t i = first; i < stack.size(); ++i) {
      stack[i] = map_tensors(stack[i], [&](const at::Tensor& tensor) {
        if (!is_pooled(tensor)) return tensor;
        const Copy& copy = *find(tensor);
        at::Tensor view = view_of_copy(tensor, copy.values, copy.span.begin);
        if (is_written(schema.arguments()[i - first])) written.emplace_back(tensor, view);
        return view;
      });
    }
    op_.handle.callBoxed(stack);
    for (const auto& [tensor, view] : written) check_unchanged(tensor, view);
    for (const Copy& copy : copies_) take_back(copy);
    for (c10::IValue& result : std::span(stack).subspan(first)) {
      result = map_tensors(result, [&](const at::Tensor& made) {
        const auto same = std::ranges::find_if(
            written, [&](const auto& pair) { return made.is_same(pair.second); });
        return same != written.end() ? same->first : made;
      });
    }
  }

 private:
  // Operands on one storage share a copy, and so alias each other as they would have.
  struct Copy {
    PooledStorage::Ptr storage;
    Range span;
    bool is_written = false;
    at::Tensor values;
  };

  std::vector<Copy>::iterator find(const at::Tensor& tensor) {
    return std::ranges::find(copies_, PooledStorage::of(tensor),
                             [](const Copy& copy) { return copy.storage.get(); });
  }

  void note(const at::Tensor& tensor, bool writes) {
    const Range span = span_of(tensor);
    auto copy = find(tensor);
    if (copy == copies_.end())
      copy = copies_.insert(copy, {PooledStorage::of(tensor)->shared(), span});
    copy->span = {std::min(span.begin, copy->span.begin), std::max(span.end, copy->span.end)};
    copy->is_written |= writes;
  }

  void check_unchanged(const at::Tensor& tensor, const at::Tensor& view) {
    if (view.sizes() == tensor.sizes() && view.is_alias_of(find(tensor)->values)) return;
    throw Error(Failure::user, "{} would give a sharded parameter another shape or other memory",
                op_.name)
        .with_hint("do that before training, or after it");
  }

  static void take_back(const Copy& copy) {
    if (!copy.is_written) return;
    const Range held = copy.storage->layout()->own();
    const Range own = intersection(copy.span, held);
    elements_of(copy.storage->write(), held.begin, own)
        .copy_(elements_of(copy.values, copy.span.begin, own));
  }

  const Operator& op_;
  std::vector<Copy> copies_;
};

bool run_by_rule(const Operator& op, Pool& pool, torch::jit::Stack& stack) {
  const auto arguments = std::span(stack).last(op.handle.schema().arguments().size());
  at::Tensor result;
  if (op.pooled_rule == PooledRule::pieces) result = in_pieces(op.name, arguments);
  if (op.name == "_to_copy" && op.pooled_rule == PooledRule::pointwise)
    result = converted({op.handle.schema(), arguments, 0, arguments[0].toTensor()});
  if (result.defined()) {
    torch::jit::drop(stack, arguments.size());
    stack.emplace_back(result);
    return true;
  }
  switch (op.pooled_rule) {
    case PooledRule::pointwise:
    case PooledRule::copy:
      return run_on_shards(op, stack);
    case PooledRule::reduction:
      return reduce_shards(op, stack);
    case PooledRule::factory:
      arguments[0] = at::empty({0}, arguments[0].toTensor().options());
      op.handle.callBoxed(stack);
      return true;
    case PooledRule::lists: {
      const at::Tensor found = op.name == kUnscale ? arguments[1].toTensor() : at::Tensor();
      if (run_on_shards(op, stack)) {
        if (found.defined()) agree_on_overflow(pool, found);
        return true;
      }
      if (arguments[0].toListRef().size() == 1) return false;
      run_item_by_item(op, stack);
      return true;
    }
    default:
      return false;
  }
}

}  // namespace

PooledRule pooled_rule_of(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  constexpr std::string_view kNamespace = "aten::";
  if (!schema.name().starts_with(kNamespace)) return PooledRule::none;
  const std::string name = schema.name().substr(kNamespace.size());
  const auto is_one_of = [&](const std::set<std::string_view>& names) {
    return names.contains(name);
  };
  const bool has_out = std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
  const bool gives_tensors = std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  });
  if (op.hasTag(at::Tag::nondeterministic_seeded)) return PooledRule::none;
  if (has_out) return op.hasTag(at::Tag::pointwise) ? PooledRule::pointwise : PooledRule::none;
  if (is_one_of({"clone", "empty_like", "full_like", "ones_like", "zeros_like"}))
    return PooledRule::copy;
  if (is_one_of({"new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"}))
    return PooledRule::factory;
  if (is_one_of({"addmm", "embedding", "mm"}) && schema.overload_name().empty())
    return PooledRule::pieces;
  if (is_one_of({"_foreach_norm", "all", "amax", "amin", "any", "linalg_vector_norm", "max", "mean",
                 "min", "sum"})) {
    return schema.returns().size() == 1 ? PooledRule::reduction : PooledRule::none;
  }
  if (is_one_of({"_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_", kUnscale}) ||
      (name.starts_with("_foreach_") &&
       schema.arguments()[0].type()->kind() == c10::TypeKind::ListType &&
       !is_one_of({"_foreach_max", "_foreach_mm", "_foreach_powsum"}))) {
    return PooledRule::lists;
  }
  const Rule rule = rule_table().find(op).split;
  const auto* const function = rule.target<decltype(&pointwise)>();
  return gives_tensors && function != nullptr && *function == &pointwise ? PooledRule::pointwise
                                                                         : PooledRule::none;
}

void run_pooled(const Operator& op, Pool& pool, torch::jit::Stack& stack) {
  pool.before_operator();
  if (run_by_rule(op, pool, stack)) return;
  GatheredCall(op, std::span(stack).last(op.handle.schema().arguments().size())).run(stack);
}

}  // namespace abreast::engine::sharding
