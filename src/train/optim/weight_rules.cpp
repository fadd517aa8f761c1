#include "train/optim/weight_rules.h"

#include <ATen/ops/zeros.h>

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include "runtime/comm/communicator.h"

namespace abreast::engine {
namespace {

bool learns_here(const Graph& graph, const ParameterStore& store, ParameterId id) {
  return graph.parameters[id].role == Parameter::Role::trainable && store.value(id).defined();
}

// The part of a parameter, or of its gradient, that this worker updates.
at::Tensor own_part(const ParameterStore& store, ParameterId id,
                    at::Tensor ParameterStore::Flat::* array) {
  const auto& [index, elements] = store.place(id);
  const ParameterStore::Flat& bucket = store.buckets()[index];
  const Range own = intersection(elements, store.updated_by(bucket, store.id()));
  return (bucket.*array).slice(0, own.begin, own.end);
}

constexpr auto kValues = &ParameterStore::Flat::values;
constexpr auto kGradients = &ParameterStore::Flat::gradients;

template <typename Visit>
void for_each_gradient(const Graph& graph, const ParameterStore& store, const Visit& visit) {
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    if (learns_here(graph, store, id)) visit(id, own_part(store, id, kGradients));
  }
}

// A split parameter has one norm.
ParameterId whole_of(const Graph& graph, ParameterId id) {
  return graph.parameters[id].part ? graph.parameters[id].part->whole : id;
}

at::Tensor sum_of_squares(const at::Tensor& flat) {
  if (flat.dtype() == at::kFloat) return flat.dot(flat);
  const at::ScalarType wide = c10::promoteTypes(flat.scalar_type(), at::kFloat);
  return at::linalg_vector_norm(flat, 2, std::nullopt, false, wide).square();
}

// By parameter.
at::Tensor squared_norms(const Graph& graph, const ParameterStore& store,
                         at::Tensor ParameterStore::Flat::* array, Communicator& everyone) {
  std::vector<at::Tensor> squares(graph.parameters.size(), at::zeros({}, store.options()));
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    if (!learns_here(graph, store, id) || (!store.is_sharded() && !store.answers_for(id))) continue;
    const at::Tensor own = sum_of_squares(own_part(store, id, array)).to(store.options().device());
    at::Tensor& sum = squares[whole_of(graph, id)];
    sum = graph.parameters[id].part ? sum.add(own) : own;
  }
  at::Tensor all = at::stack(squares).to(at::kDouble);
  everyone.all_reduce(all).wait();
  return all;
}

void scale_gradients(const Graph& graph, const ParameterStore& store,
                     const at::Tensor& by_parameter) {
  const at::Tensor factors = by_parameter.to(at::kFloat).expand({std::ssize(graph.parameters)});
  for_each_gradient(graph, store, [&](ParameterId id, const at::Tensor& own) {
    own.mul_(factors[whole_of(graph, id)].to(own.device()));
  });
}

}  // namespace

Regularizer read_regularizer(Settings& settings, const std::string& key) {
  if (!settings.has(key)) return {};
  Settings chosen = settings.nested(key, "");
  const std::string kind = chosen.kind();
  if (kind != "l1" && kind != "l2" && kind != "l1l2") throw settings.unsupported(key);
  const Regularizer regularizer{chosen.number("l1", kind == "l1" ? 0.01 : 0),
                                chosen.number("l2", kind == "l2" ? 0.01 : 0)};
  chosen.finish();
  return regularizer;
}

Constraint read_constraint(Settings& settings, const std::string& key, const Shape& shape) {
  if (!settings.has(key)) return {};
  Settings chosen = settings.nested(key, "");
  const std::string kind = chosen.kind();
  if (kind == "nonneg") return {Constraint::Kind::non_negative};
  Constraint constraint{Constraint::Kind::norm};
  if (kind == "maxnorm") {
    constraint.most = chosen.number("max_value", 2);
  } else if (kind == "minmaxnorm") {
    constraint.least = chosen.number("min_value", 0);
    constraint.most = chosen.number("max_value", 1);
    constraint.rate = chosen.number("rate", 1);
  } else if (kind == "unitnorm") {
    constraint.least = constraint.most = 1;
  } else {
    throw settings.unsupported(key);
  }
  constraint.axes = chosen.has("axis") ? chosen.sizes("axis") : Shape{0};
  for (int64_t axis = 1; chosen.is_null("axis") && axis < std::ssize(shape); ++axis) {
    constraint.axes.push_back(axis);
  }
  for (int64_t& axis : constraint.axes) {
    if (axis < 0) axis += std::ssize(shape);
    if (axis < 0 || axis >= std::ssize(shape)) throw chosen.unsupported("axis");
  }
  chosen.finish();
  return constraint;
}

Clipping read_clipping(Settings& optimizer) {
  using enum Clipping::Kind;
  Clipping clipping;
  for (const auto& [key, kind] : {std::pair("clipvalue", value), std::pair("clipnorm", norm),
                                  std::pair("global_clipnorm", global_norm)}) {
    const double limit = optimizer.number(key, 0);
    if (limit <= 0) continue;
    if (clipping.kind != none) throw bad_input("{} clips in more than one way", optimizer.owner());
    clipping = {kind, limit};
  }
  return clipping;
}

at::Tensor penalty_of(const Regularizer& regularizer, const at::Tensor& x) {
  const at::Tensor squares = x.square().mul(regularizer.l2);
  return regularizer.l1 == 0 ? squares : squares.add(x.abs(), regularizer.l1);
}

bool is_regularized(const Parameter& parameter) {
  return parameter.role == Parameter::Role::trainable && parameter.regularizer != Regularizer();
}

at::Tensor weight_penalty(const Graph& graph, const ParameterStore& store) {
  at::Tensor total;
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    if (!is_regularized(graph.parameters[id]) || !store.value(id).defined()) continue;
    if (!store.answers_for(id)) continue;
    const at::Tensor weights = store.own_run(id).tensor;
    const auto [l1, l2] = graph.parameters[id].regularizer;
    if (!total.defined()) total = weights.new_zeros({}, at::kDouble);
    if (l1 != 0) total.add_(weights.norm(1), l1);
    if (l2 != 0) total.add_(weights.dot(weights), l2);
  }
  return total;
}

void add_penalty_gradients(const Graph& graph, const ParameterStore& store) {
  // A piece at a time, because the plan has left no room for a copy of a large parameter.
  constexpr int64_t kPiece = 1 << 18;
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    if (!is_regularized(graph.parameters[id]) || !store.value(id).defined()) continue;
    const auto [l1, l2] = graph.parameters[id].regularizer;
    const at::Tensor weights = own_part(store, id, kValues);
    const at::Tensor gradient = own_part(store, id, kGradients).add_(weights, 2 * l2);
    for (int64_t first = 0; l1 != 0 && first < weights.numel(); first += kPiece)
      gradient.slice(0, first, first + kPiece)
          .add_(weights.slice(0, first, first + kPiece).sign(), l1);
  }
}

at::Tensor gradient_norm(const Graph& graph, const ParameterStore& store, Communicator& everyone) {
  return squared_norms(graph, store, kGradients, everyone).sum().sqrt_();
}

void clip_gradients(const Graph& graph, const ParameterStore& store, Clipping clipping,
                    Communicator& everyone) {
  if (clipping.kind == Clipping::Kind::none) return;
  if (clipping.kind == Clipping::Kind::value) {
    for_each_gradient(graph, store, [&](ParameterId, const at::Tensor& own) {
      own.clamp_(-clipping.limit, clipping.limit);
    });
    return;
  }
  const at::Tensor norms = clipping.kind == Clipping::Kind::global_norm
                               ? gradient_norm(graph, store, everyone)
                               : squared_norms(graph, store, kGradients, everyone).sqrt_();
  scale_gradients(graph, store, norms.div_(clipping.limit).clamp_min_(1).reciprocal_());
}

void clip_rates(const Graph& graph, const ParameterStore& store, double eta, double rate,
                Communicator& everyone) {
  if (eta == 0) return;
  const at::Tensor allowed = squared_norms(graph, store, kValues, everyone).sqrt_().mul_(eta);
  const at::Tensor wanted = squared_norms(graph, store, kGradients, everyone).sqrt_().mul_(rate);
  scale_gradients(graph, store, allowed.div(wanted).clamp_max_(1).masked_fill_(allowed.eq(0), 1));
}

void constrain(const Graph& graph, const ParameterStore& store) {
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    const auto& [kind, axes, least, most, rate] = graph.parameters[id].constraint;
    if (kind == Constraint::Kind::none || !learns_here(graph, store, id)) continue;
    const at::Tensor& weights = store.value(id);
    if (kind == Constraint::Kind::non_negative) {
      weights.clamp_min_(0);
      continue;
    }
    const at::Tensor norms = weights.norm(2, axes, /*keepdim=*/true);
    weights.mul_(norms.lerp(norms.clamp(least, most), rate).div_(norms.add(1e-7)));
  }
}

}  // namespace abreast::engine
