#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace abreast::engine::sharding {

struct Operator;
class Pool;

// What an operator can do with pooled operands, other than gather them.
enum class PooledRule {
  none,
  pointwise,
  copy,       // it is pointwise, and is how an optimizer makes its state
  lists,      // it is pointwise on each item of its lists
  reduction,  // to one number
  factory,    // it reads only its operand's type and device
  pieces,
};

PooledRule pooled_rule_of(const c10::OperatorHandle& op);

// Runs an operator that has a pooled operand. Where its rule does not apply, the operands are
// gathered for this one call, and those that it writes to are taken back.
void run_pooled(const Operator& op, Pool& pool, torch::jit::Stack& stack);

}  // namespace abreast::engine::sharding
