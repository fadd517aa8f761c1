#pragma once

#include "runtime/worker/worker.h"
#include "train/loss/objective.h"

namespace abreast::engine {

// Runs each piece of a user's code once, forward and backward, on half of a small sharded batch,
// and notes in the graph what it tried to send. Code that sends nothing treats its samples apart,
// and only such code can run on one micro-batch after another. All workers call this together.
void try_user_code(Graph& graph, const Objective* objective, bool training, BatchNorm batch_norm,
                   const Worker& worker);

}  // namespace abreast::engine
