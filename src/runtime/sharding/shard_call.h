#pragma once

#include "runtime/sharding/local_call.h"

// The ways to run an operator on the shards of pooled tensors, with no gather. Each takes the
// arguments off the top of a stack and leaves the results there, or returns false and does nothing.
namespace abreast::engine::sharding {

// For a pointwise operator, or for one that is so on each item of its lists, as an optimizer's is.
bool run_on_shards(const Operator& op, torch::jit::Stack& stack);

// For an operator that reduces a whole tensor, or each of a list, to one number.
bool reduce_shards(const Operator& op, torch::jit::Stack& stack);

}  // namespace abreast::engine::sharding
