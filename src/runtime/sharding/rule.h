#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <span>

#include "runtime/sharding/sharded_tensor.h"

// What Abreast knows of each operator. An operator that is in none of the tables runs on gathered
// operands, so a rule only ever adds speed.
namespace abreast::engine::sharding {

// One call of an operator, with the sharded operand whose rows the others are to follow.
struct OpCall {
  const c10::FunctionSchema& schema;
  std::span<const c10::IValue> arguments;
  size_t lead = 0;  // its place among the arguments, which may be that of a list
  const at::Tensor& tensor;
  std::optional<Placement> placement;  // a rule may count on it, and a decomposition may not

  int64_t axis() const { return placement->axis; }
  int64_t rank() const { return tensor.dim(); }
  // The same axis counted from the end, as broadcasting does.
  int64_t axis_from_end() const { return axis() - rank(); }

  std::optional<size_t> find(std::string_view name) const;
  // It is None if the operator has no such argument.
  const c10::IValue& operator[](std::string_view name) const;
  const at::Tensor& tensor_at(size_t index) const { return arguments[index].toTensor(); }
  // The axes that the argument `dim` or `dims` names, as a mask. None at all means every axis.
  uint64_t named_axes(int64_t among) const;
};

// How an operator runs on one rank's rows.
struct Split {
  static constexpr int64_t kWhole = INT64_MIN;        // the same on every rank
  static constexpr int64_t kPartial = INT64_MIN + 1;  // a term of a sum over the ranks

  // For each argument, the axis along which its tensors are cut. A negative one counts from the
  // end, and then a tensor may be broadcast along it. An argument that is kPartial counts on one
  // rank.
  c10::SmallVector<int64_t, 8> cuts;
  // For each result, its sharded axis, kWhole or kPartial. The last entry also serves for any
  // others.
  c10::SmallVector<int64_t, 3> results;

  // An argument, or an item of one, that is the size of the sharded axis.
  struct SizeArgument {
    size_t argument = 0;
    size_t item = 0;
  };
  std::optional<SizeArgument> size;
  // The results hold this many of the batch along their sharded axis, and so may the operands.
  std::optional<int64_t> groups;
  // The operator divides by a count of rows, so the results must be weighted by the rank's share.
  bool averages = false;
  // What fills the rows on which a rank that has too few finds out the results' layout.
  int stand_in = 0;

  Split(const OpCall& call, std::initializer_list<int64_t> result_axes)
      : cuts(call.arguments.size(), kWhole), results(result_axes) {}

  Split& cut(std::initializer_list<size_t> arguments, int64_t axis);
  Split& cut_all(int64_t axis);
  int64_t result(size_t index) const { return results[std::min(index, results.size() - 1)]; }
};

using Results = std::vector<c10::IValue>;

// A pure function of the operator's name, its operands' shapes and their placements. It returns
// nothing if the call needs more than a rank's own rows.
using Rule = std::function<std::optional<Split>(const OpCall&)>;
// Computes the results from other operators on the same sharded tensors, or returns nothing.
using Decomposition = std::function<std::optional<Results>(const OpCall&)>;

// How an operator that is linear keeps a partial sum partial.
struct Linearity {
  // It is linear in these arguments together, as a sum is.
  std::vector<size_t> terms;
  // It is linear in any one of these, as a product is.
  std::vector<size_t> factors;
};

struct OperatorRules {
  Decomposition decompose;  // is tried first
  Rule split;
  Linearity linearity;
  // It is worth dividing even if every rank has all of its operands. Other operators then run
  // whole, so that their results need no gather either.
  bool is_costly = false;
  bool selects_rows = false;  // its result's first axis is worth dividing, whatever its length
};

// The rules by the operators' names, which are without namespace, overload or final underscore.
class RuleTable {
 public:
  // `names` are separated by spaces.
  void add(std::string_view names, const Rule& rule);
  void decompose(std::string_view names, const Decomposition& decomposition);
  void linear(std::string_view names, const Linearity& linearity);
  void costly(std::string_view names);
  void selecting(std::string_view names);

  OperatorRules find(const c10::OperatorHandle& op) const;

 private:
  void edit(std::string_view names, const std::function<void(OperatorRules&)>& change);

  std::map<std::string, OperatorRules, std::less<>> entries_;
};

const RuleTable& rule_table();

// The families, each in the file of its name.
void add_pointwise_rules(RuleTable& table);
void add_factory_rules(RuleTable& table);
void add_axis_rules(RuleTable& table);
void add_reduction_rules(RuleTable& table);
void add_product_rules(RuleTable& table);
void add_layer_rules(RuleTable& table);
void add_loss_rules(RuleTable& table);
void add_index_rules(RuleTable& table);
void add_batch_norm_rules(RuleTable& table);
void add_linear_rules(RuleTable& table);

// The rule for every operator that LibTorch tags as pointwise.
std::optional<Split> pointwise(const OpCall& call);

// Calls the operator of `call` on other arguments.
Results call_again(const OpCall& call, Results arguments);

}  // namespace abreast::engine::sharding
