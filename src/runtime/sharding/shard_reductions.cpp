// A pooled tensor's sum, norm or extreme is the same function of its shards' own.

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <map>

#include "runtime/sharding/pool.h"
#include "runtime/sharding/pooled_tensor.h"
#include "runtime/sharding/shard_call.h"

namespace abreast::engine::sharding {
namespace {

struct Reducer {
  // Along the first axis.
  std::function<at::Tensor(const at::Tensor&)> reduce;
  double of_nothing = 0;
};

Reducer norm_of_order(double order) {
  return {[order](const at::Tensor& x) {
            return at::linalg_vector_norm(x, order, at::IntArrayRef{0}, false,
                                          wide_type(x.scalar_type()));
          },
          order < 0 ? INFINITY : 0};
}

Reducer reducer_for(const std::string& name) {
  if (name == "max" || name == "amax" || name == "any")
    return {[](const at::Tensor& x) { return x.amax(0); }, -INFINITY};
  if (name == "min" || name == "amin" || name == "all")
    return {[](const at::Tensor& x) { return x.amin(0); }, INFINITY};
  return {[](const at::Tensor& x) { return x.sum(0, false, wide_type(x.scalar_type())); }};
}

// `own` has a float64 for each of this rank's shards. One collective serves them all.
at::Tensor reduce_over_ranks(const Pool& pool, const at::Tensor& own, const Reducer& reducer,
                             std::string_view operation) {
  Communicator* group = pool.options().group;
  if (group == nullptr) return at::ones(own.sizes(), own.options());
  pool.before_collective(operation, own.numel());
  const at::Tensor all = own.new_empty({group->size(), own.numel()});
  group->all_gather(own, all).wait();
  return reducer.reduce(all);
}

// This rank's elements, or if it has none, one that changes no result.
at::Tensor shard_to_reduce(const at::Tensor& tensor, const Reducer& reducer) {
  const at::Tensor& shard = PooledStorage::of(tensor)->read();
  if (shard.numel() > 0) return shard;
  return at::full({1}, reducer.of_nothing, tensor.options().dtype(wide_type(tensor.scalar_type())));
}

// In float64. A GPU takes the norms of all the shards in one launch.
at::Tensor norms_of(const std::vector<at::Tensor>& tensors, double order) {
  const Reducer reducer = norm_of_order(order);
  std::vector<at::Tensor> shards;
  at::ScalarType wide = at::kFloat;
  for (const at::Tensor& tensor : tensors) {
    shards.push_back(shard_to_reduce(tensor, reducer));
    wide = c10::promoteTypes(wide, tensor.scalar_type());
  }
  std::vector<at::Tensor> own = at::_foreach_norm(shards, order, wide);
  for (at::Tensor& norm : own) norm = norm.to(tensors.front().device());
  return reduce_over_ranks(PooledStorage::of(tensors.front())->pool(),
                           at::stack(own).to(at::kDouble), reducer, "a norm");
}

bool has_real_shards(const at::Tensor& tensor) {
  return covers_storage(tensor) && (tensor.is_floating_point() || tensor.dtype() == at::kBool);
}

std::optional<c10::IValue> norms_of_list(const OpCall& call) {
  const double order = call["ord"].toScalar().toDouble();
  const auto type = call["dtype"].toOptional<at::ScalarType>();
  std::vector<at::Tensor> tensors = call.arguments[0].toTensorVector();
  std::vector<at::Tensor> pooled;
  std::ranges::copy_if(tensors, std::back_inserter(pooled), has_real_shards);
  const at::Tensor norms = pooled.empty() ? at::Tensor() : norms_of(pooled, order);
  std::map<at::ScalarType, at::Tensor> norms_by_type;
  int64_t next = 0;
  for (at::Tensor& tensor : tensors) {
    if (!has_real_shards(tensor)) {
      tensor = at::linalg_vector_norm(tensor, order, std::nullopt, false, type);
      continue;
    }
    const at::ScalarType wanted = type.value_or(tensor.scalar_type());
    if (!norms_by_type.contains(wanted)) norms_by_type[wanted] = norms.to(wanted);
    tensor = norms_by_type[wanted][next++];
  }
  return tensors;
}

std::optional<c10::IValue> number_of(const Operator& op, const OpCall& call) {
  const at::Tensor& tensor = call.tensor_at(0);
  const bool is_logical = op.name == "any" || op.name == "all";
  const bool reduces_all = call.named_axes(tensor.dim()) + 1 == uint64_t{1} << tensor.dim();
  if (!has_real_shards(tensor) || !reduces_all ||
      (is_logical && (call.find("dim") || tensor.dtype() != at::kBool)) ||
      (call["dtype"].isInt() && !c10::isFloatingType(call["dtype"].toScalarType())) ||
      (op.name == "sum" && !tensor.is_floating_point())) {
    return std::nullopt;
  }
  // One element shows the result's shape and type.
  Results arguments(call.arguments.begin(), call.arguments.end());
  arguments[0] = at::ones(Shape(tensor.dim(), 1), tensor.options());
  const at::Tensor result = call_again(call, std::move(arguments)).front().toTensor();
  const Reducer reducer =
      call.find("ord") ? norm_of_order(call["ord"].toScalar().toDouble()) : reducer_for(op.name);
  const at::Tensor own =
      reducer.reduce(shard_to_reduce(tensor, reducer)).to(tensor.device(), at::kDouble).view({1});
  const at::Tensor value =
      reduce_over_ranks(PooledStorage::of(tensor)->pool(), own, reducer, op.name)[0];
  return result.copy_(op.name == "mean" ? value.div(tensor.numel()) : value);
}

}  // namespace

bool reduce_shards(const Operator& op, torch::jit::Stack& stack) {
  const auto arguments = std::span(stack).last(op.handle.schema().arguments().size());
  const at::Tensor none;
  const OpCall call{op.handle.schema(), arguments, 0, none};
  if (call.find("ord") && call["ord"].toScalar().equal(0)) return false;
  const std::optional<c10::IValue> result =
      arguments[0].isList() ? norms_of_list(call) : number_of(op, call);
  if (!result) return false;
  torch::jit::drop(stack, arguments.size());
  stack.push_back(*result);
  return true;
}

}  // namespace abreast::engine::sharding
