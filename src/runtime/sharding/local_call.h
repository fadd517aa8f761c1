#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/sharding/pooled_call.h"
#include "runtime/sharding/rule.h"

// The three ways to run an operator that has a sharded or partial operand. Each takes the arguments
// off the top of a stack, and leaves the results there.
namespace abreast::engine::sharding {

// What is known of an operator before any call.
struct Operator {
  c10::OperatorHandle handle;
  std::string name;  // without "aten::"
  OperatorRules rules;
  PooledRule pooled_rule;
  bool is_in_place = false;  // it writes to its first argument, and returns that

  explicit Operator(const c10::OperatorHandle& op);
};

// On this rank's rows, as a rule has said. Returns false, having done nothing, if the operands'
// sizes do not fit the rule.
bool run_on_rows(const Operator& op, const Placement& placement, const Split& split,
                 torch::jit::Stack& stack);

// On this rank's terms of partial sums. Returns false if the operator is not linear in them.
bool run_on_terms(const Operator& op, const PartitionPtr& partition, torch::jit::Stack& stack);

// On gathered operands. Where they can, the results are marked to lie as `placement` does.
void run_whole(const Operator& op, const std::optional<Placement>& placement,
               torch::jit::Stack& stack);

}  // namespace abreast::engine::sharding
