// Operators that read only their operand's shape or type, and so never need to communicate.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include "runtime/sharding/rule.h"

namespace abreast::engine::sharding {
namespace {

at::Tensor plain_like(const at::Tensor& tensor) {
  return at::empty_strided(
      tensor.sizes(), at::infer_dense_strides(tensor.sizes(), tensor.strides()), tensor.options());
}

Results call_with_self(const OpCall& call, const at::Tensor& self) {
  Results arguments(call.arguments.begin(), call.arguments.end());
  arguments[0] = self;
  return call_again(call, std::move(arguments));
}

std::optional<Results> like_unsharded(const OpCall& call) {
  if (call.lead != 0 || call.placement) return std::nullopt;
  return call_with_self(call, plain_like(call.tensor));
}

// Every rank draws the whole batch's numbers, so they are those of one device, and the ranks'
// generators stay alike.
std::optional<Results> draw_whole(const OpCall& call) {
  const auto is_tensor = [](const c10::IValue& argument) { return argument.isTensor(); };
  const bool is_in_place = call.schema.is_mutable();
  const bool reads_values = !is_in_place && !call.schema.name().ends_with("_like");
  if (call.lead != 0 || reads_values || std::ranges::count_if(call.arguments, is_tensor) > 1 ||
      (is_in_place && !call.tensor.is_non_overlapping_and_dense())) {
    return std::nullopt;
  }
  const at::Tensor drawn = call_with_self(call, plain_like(call.tensor)).front().toTensor();
  if (is_in_place) return Results{call.tensor.copy_(drawn)};
  return Results{call.placement ? mark_rows(drawn, *call.placement) : drawn};
}

// A new tensor is born sharded along an axis that is as long as its parent's. Some of autograd's
// formulas make a flat one, and then view it as the batch.
std::optional<Placement> placement_at_birth(const Placement& parent, at::IntArrayRef sizes) {
  const bool may_divide = parent.partition->mesh().divides_new_tensors || is_in_backward();
  if (!may_divide || c10::multiply_integers(sizes) == 0) return std::nullopt;
  if (parent.axis < std::ssize(sizes) && sizes[parent.axis] == parent.size()) return parent;
  const auto* const found = std::ranges::find(sizes, parent.size());
  if (found != sizes.end()) return parent.on_axis(found - sizes.begin());
  const int64_t rows = parent.partition->size();
  if (!is_in_backward() || sizes.size() != 1 || sizes[0] % rows != 0) return std::nullopt;
  return Placement{.partition = parent.partition, .unit = sizes[0] / rows};
}

std::optional<Results> make_new(const OpCall& call) {
  const at::Tensor parent = at::empty({0}, call.tensor.options());
  const std::vector<int64_t> sizes = call["size"].toIntVector();
  const std::vector<int64_t> strides = call.find("stride")
                                           ? call["stride"].toIntVector()
                                           : at::IntArrayRef(c10::contiguous_strides(sizes)).vec();
  const std::optional<Placement> placement =
      call.placement ? placement_at_birth(*call.placement, sizes) : std::nullopt;
  if (!placement || !at::IntArrayRef(strides).equals(at::infer_dense_strides(sizes, strides)))
    return call_with_self(call, parent);

  // One element shows the type, the device and the value that the call asks for.
  Results arguments(call.arguments.begin(), call.arguments.end());
  arguments[0] = parent;
  arguments[1] = std::vector<int64_t>();
  if (call.find("stride")) arguments[2] = std::vector<int64_t>();
  const at::Tensor element = call_again(call, std::move(arguments)).front().toTensor();
  if (element.is_meta() || element.layout() != at::kStrided) return call_with_self(call, parent);
  const at::Tensor made = empty_sharded(sizes, strides, *placement, element.options());
  return Results{call.schema.name().starts_with("aten::new_empty") ? made : made.copy_(element)};
}

}  // namespace

void add_factory_rules(RuleTable& table) {
  constexpr std::string_view kLikes = "empty_like zeros_like ones_like full_like";
  table.add(kLikes, pointwise);
  table.decompose(kLikes, like_unsharded);
  table.decompose("new_empty new_empty_strided new_zeros new_ones new_full", make_new);
  table.decompose(
      "rand_like randn_like randint_like bernoulli cauchy exponential geometric log_normal normal "
      "random uniform",
      draw_whole);
}

}  // namespace abreast::engine::sharding
