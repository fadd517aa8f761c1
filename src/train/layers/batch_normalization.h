#pragma once

#include <memory>

#include "core/graph/graph.h"
#include "runtime/executor/operation.h"

namespace abreast::engine {

// A tensor is viewed as (outer, channels, inner).
struct BatchNormOptions {
  int64_t channels = 0;
  int64_t inner = 1;
  double momentum = 0;  // the part of the averages that is kept
  double epsilon = 0;
  bool scale = true;
  bool center = true;
  bool frozen = false;             // uses the moving statistics even in training
  bool averages_unbiased = false;  // as PyTorch does, and Keras does not
  std::optional<double> leak;      // of a ReLU that it applies too
};

std::shared_ptr<Operation> make_batch_normalization(const BatchNormOptions& options);

// Has each batch normalisation apply the ReLU that follows it, in the same pass. The ReLU's node
// stays, with nothing to do, so that plans and placements mean what they did.
void fuse_rectifiers(Graph& graph);

// If the node is a BatchNormalization, it will use its moving statistics in training too.
void freeze_statistics(Graph& graph, Node& node);

}  // namespace abreast::engine
