#pragma once

#include "core/graph/settings.h"
#include "runtime/executor/parameter_store.h"

// What is done to weights and their gradients besides the optimizer's rule. Each gives the same
// result however the parameters are spread, split or sharded.
namespace abreast::engine {

class Communicator;

// The option `key`, which may be absent.
Regularizer read_regularizer(Settings& settings, const std::string& key);
Constraint read_constraint(Settings& settings, const std::string& key, const Shape& shape);

struct Clipping {
  enum class Kind { none, value, norm, global_norm };
  Kind kind = Kind::none;
  double limit = 0;
};
Clipping read_clipping(Settings& optimizer);

// Of each element.
at::Tensor penalty_of(const Regularizer& regularizer, const at::Tensor& x);

bool is_regularized(const Parameter& parameter);

// That on the weights for which this worker answers, or nothing.
at::Tensor weight_penalty(const Graph& graph, const ParameterStore& store);

// These come after the buckets are reduced. `everyone` is all the plan's workers, and all call
// them.
void add_penalty_gradients(const Graph& graph, const ParameterStore& store);
at::Tensor gradient_norm(const Graph& graph, const ParameterStore& store, Communicator& everyone);
void clip_gradients(const Graph& graph, const ParameterStore& store, Clipping clipping,
                    Communicator& everyone);
// Layer-wise adaptive rate clipping, after You, Gitman and Ginsburg (2017): no gradient times the
// rate may be longer than `eta` times its weight, unless that is zero.
void clip_rates(const Graph& graph, const ParameterStore& store, double eta, double rate,
                Communicator& everyone);

// After the update, when every holder has all of each parameter.
void constrain(const Graph& graph, const ParameterStore& store);

}  // namespace abreast::engine
