#pragma once

// Runs nodes in their precision. Between nodes that can take it, a value that the graph declares as
// float32 may stay in half precision.

#include "core/graph/graph.h"
#include "runtime/executor/operation.h"

namespace abreast::engine {

at::ScalarType scalar_type(Precision precision);

// Returns the tensor in the type that the graph declares for the value.
at::Tensor widened(const Graph& graph, ValueId value, const at::Tensor& tensor);

Tensors run_forward(const Graph& graph, const Node& node, Call& call, Tensors inputs);
at::Tensor forward_message(const Graph& graph, const Node& node, Call& call, Tensors inputs);
void run_forward_without_samples(const Node& node, Call& call);
Tensors run_backward(const Graph& graph, const Node& node, Call& call, Tensors output_gradients);

}  // namespace abreast::engine
