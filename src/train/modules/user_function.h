#pragma once

#include <functional>
#include <memory>
#include <set>

#include "base/error.h"
#include "core/graph/graph.h"
#include "runtime/executor/operation.h"
#include "runtime/executor/parameter_store.h"

namespace abreast::engine {

// Which of a store's parameters have had a gradient on this worker.
struct UsedParameters {
  const ParameterStore* store = nullptr;
  size_t count = 0;  // of them all
  std::set<ParameterId> ids;
};

// A user's own code as a node: a whole module, a part of a traced one, or a custom layer. It
// is given the whole batch as sharded tensors, on every replica, even one that has no samples.
struct UserNode {
  std::vector<std::string> layers;
  std::string recipe;
  // Gives the code its parameters for one pass, forward or backward; and then none. Code that only
  // borrows their data must then leave its own gradients in their .grad.
  std::function<void(const Tensors& parameters)> bind;
  std::function<Tensors(const Tensors& inputs, bool training)> run;
  bool is_per_sample = false;  // if so, it is given only this rank's rows, as plain tensors

  std::vector<ValueId> inputs;
  std::vector<ParameterId> parameters;
  Tensors example_inputs;   // if empty, they are made up
  Tensors example_outputs;  // only their shapes and types matter
  std::shared_ptr<UsedParameters> used;
};

std::vector<ValueId> add_user_node(Graph& graph, UserNode node);

// Two samples that most layers would take.
at::Tensor made_up_samples(const Graph& graph, ValueId value);

// Whether the last autograd node of this tensor is a sigmoid or a softmax.
bool are_probabilities(const at::Tensor& output);

}  // namespace abreast::engine
