#pragma once

#include "runtime/executor/operation.h"

namespace abreast::engine {

// LoRA, of Hu and others (2022). The operation's first parameter is frozen, and two factors follow
// its others. It is run with `scale` times their product added to the first.
std::shared_ptr<Operation> with_low_rank_update(std::shared_ptr<Operation> operation, double scale);

// Adds that to the weight, and returns it. The left factor has all its axes but the last.
at::Tensor add_low_rank_update(const at::Tensor& weight, const at::Tensor& left,
                               const at::Tensor& right, double scale);

}  // namespace abreast::engine
