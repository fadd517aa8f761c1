#include "runtime/sharding/rule.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <sstream>

namespace abreast::engine::sharding {

std::optional<size_t> OpCall::find(std::string_view name) const {
  const auto found = std::ranges::find(schema.arguments(), name, &c10::Argument::name);
  if (found == schema.arguments().end()) return std::nullopt;
  return found - schema.arguments().begin();
}

const c10::IValue& OpCall::operator[](std::string_view name) const {
  static const c10::IValue none;
  const std::optional<size_t> index = find(name);
  return index ? arguments[*index] : none;
}

uint64_t OpCall::named_axes(int64_t among) const {
  const c10::IValue& given = find("dims") ? (*this)["dims"] : (*this)["dim"];
  if (given.isInt()) return uint64_t{1} << c10::maybe_wrap_dim(given.toInt(), among);
  uint64_t axes = 0;
  if (given.isList()) {
    for (const c10::IValue& axis : given.toListRef())
      axes |= uint64_t{1} << c10::maybe_wrap_dim(axis.toInt(), among);
  }
  return axes != 0 ? axes : (uint64_t{1} << among) - 1;
}

Split& Split::cut(std::initializer_list<size_t> arguments, int64_t axis) {
  for (const size_t argument : arguments) cuts[argument] = axis;
  return *this;
}

Split& Split::cut_all(int64_t axis) {
  std::ranges::fill(cuts, axis);
  return *this;
}

void RuleTable::edit(std::string_view names, const std::function<void(OperatorRules&)>& change) {
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) change(entries_[name]);
}

void RuleTable::add(std::string_view names, const Rule& rule) {
  edit(names, [&](OperatorRules& entry) { entry.split = rule; });
}

void RuleTable::decompose(std::string_view names, const Decomposition& decomposition) {
  edit(names, [&](OperatorRules& entry) { entry.decompose = decomposition; });
}

void RuleTable::linear(std::string_view names, const Linearity& linearity) {
  edit(names, [&](OperatorRules& entry) { entry.linearity = linearity; });
}

void RuleTable::costly(std::string_view names) {
  edit(names, [&](OperatorRules& entry) { entry.is_costly = true; });
}

void RuleTable::selecting(std::string_view names) {
  edit(names, [&](OperatorRules& entry) { entry.selects_rows = true; });
}

OperatorRules RuleTable::find(const c10::OperatorHandle& op) const {
  constexpr std::string_view kNamespace = "aten::";
  std::string_view name = op.schema().name();
  if (std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out)) return {};
  // An extension's operator, such as one that crops regions, often feeds further layers.
  if (!name.starts_with(kNamespace)) return {.selects_rows = true};
  name.remove_prefix(kNamespace.size());
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  const auto entry = entries_.find(name);
  OperatorRules rules = entry == entries_.end() ? OperatorRules() : entry->second;
  const bool returns_tensors = std::ranges::all_of(op.schema().returns(), [](const auto& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  });
  if (!rules.split && op.hasTag(at::Tag::pointwise) && returns_tensors) rules.split = pointwise;
  return rules;
}

const RuleTable& rule_table() {
  static const RuleTable table = [] {
    RuleTable all;
    for (const auto add : {add_pointwise_rules, add_factory_rules, add_axis_rules,
                           add_reduction_rules, add_product_rules, add_layer_rules, add_loss_rules,
                           add_index_rules, add_batch_norm_rules, add_linear_rules}) {
      add(all);
    }
    return all;
  }();
  return table;
}

Results call_again(const OpCall& call, Results arguments) {
  c10::Dispatcher::singleton().findSchema(call.schema.operator_name())->callBoxed(arguments);
  return arguments;
}

}  // namespace abreast::engine::sharding
