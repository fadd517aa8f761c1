#include "runtime/sharding/boundary.h"

#include <torch/csrc/autograd/custom_function.h>

#include "runtime/sharding/batch_scope.h"
#include "runtime/sharding/work_meter.h"

namespace abreast::engine::sharding {
namespace {

using torch::autograd::AutogradContext;
using TensorVector = std::vector<at::Tensor>;

constexpr std::string_view kBoundary = "per_sample";

struct Crossing final : torch::CustomClassHolder {
  Placement placement;
  RowAxes axes;
  bool enters = false;
  Layouts layouts = Layouts::unknown;
};

// A tensor of its own for autograd, which still notices if the memory that they share is changed.
at::Tensor alias_for(const at::Tensor& source, const at::Tensor& values) {
  at::Tensor alias = values.variable_data();
  if (!source.is_inference() && !alias.is_inference())
    alias.unsafeGetTensorImpl()->set_version_counter(
        source.unsafeGetTensorImpl()->version_counter());
  return alias;
}

at::Tensor enter(const at::Tensor& tensor, const Placement& lead, std::optional<int64_t> axis) {
  if (!axis) return whole(tensor, kBoundary);
  Placement placement = lead.on_axis(*axis);
  placement.unit = tensor.size(*axis) / (lead.groups * lead.partition->size());
  const at::Tensor rows = local_rows(tensor, placement, kBoundary);
  return lead.partition->own().empty() ? stand_in_rows(tensor, placement, 1, 0) : rows;
}

at::Tensor leave(const at::Tensor& local, const Placement& lead, std::optional<int64_t> axis,
                 Layouts layouts) {
  const int64_t rows = lead.partition->own().size();
  if (!axis) {
    return make_partial(
        rows > 0 ? local.clone(at::MemoryFormat::Contiguous) : local.new_zeros(local.sizes()),
        lead.partition);
  }
  const int64_t count = lead.groups * std::max<int64_t>(rows, 1);
  if (local.dim() <= *axis || local.size(*axis) % count != 0) {
    throw Error(Failure::user,
                "code that treats samples apart was given {} of them, and returned the shape {}",
                count, format_shape(local.sizes().vec()))
        .with_hint("it must return tensors that have the samples as their first axis");
  }
  const Placement placement{lead.partition, *axis, lead.groups, local.size(*axis) / count};
  const auto is_plural = [](Range share) { return share.size() > 1; };
  if (layouts == Layouts::alike && std::ranges::all_of(lead.partition->rows(), is_plural))
    return make_sharded(local, placement);
  return from_local(local.narrow(*axis, 0, placement.local_size()), placement,
                    strides_like(local, *axis, placement.size()));
}

TensorVector cross(const Placement& placement, const TensorVector& tensors, const RowAxes& axes,
                   bool enters, Layouts layouts = Layouts::unknown);

// Each direction is the other's derivative. One node takes all the tensors, so that every rank's
// graph is the same outside the boundary, whatever its code did inside.
struct CrossRows final : torch::autograd::Function<CrossRows> {
  static TensorVector forward(AutogradContext* context, at::TensorList tensors,
                              const c10::intrusive_ptr<Crossing>& crossing) {
    context->saved_data["crossing"] = c10::IValue::make_capsule(crossing);
    // Inside, one rank's code may have left an input unused. Outside, all ranks do the same.
    context->set_materialize_grads(crossing->enters);
    TensorVector results;
    TensorVector constants;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::optional<int64_t> axis = crossing->axes[i];
      const at::Tensor moved =
          crossing->enters ? enter(tensors[i], crossing->placement, axis)
                           : leave(tensors[i], crossing->placement, axis, crossing->layouts);
      results.push_back(alias_for(tensors[i], moved));
      if (!tensors[i].requires_grad()) constants.push_back(results.back());
    }
    context->mark_non_differentiable(constants);
    return results;
  }

  static TensorVector backward(AutogradContext* context, TensorVector gradients) try {
    const auto crossing =
        c10::static_intrusive_pointer_cast<Crossing>(context->saved_data["crossing"].toCapsule());
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!context->needs_input_grad(i)) gradients[i].reset();
    }
    gradients =
        cross(crossing->placement, gradients, crossing->axes, !crossing->enters, crossing->layouts);
    gradients.emplace_back();  // of the crossing
    return gradients;
  } catch (const Error&) {
    remember_current_exception();
    throw;
  }
};

TensorVector cross(const Placement& placement, const TensorVector& tensors, const RowAxes& axes,
                   bool enters, Layouts layouts) {
  const auto crossing = c10::make_intrusive<Crossing>();
  crossing->placement = placement;
  crossing->enters = enters;
  crossing->layouts = layouts;
  TensorVector defined;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    defined.push_back(tensors[i]);
    crossing->axes.push_back(axes[std::min(i, axes.size() - 1)]);
  }
  if (defined.empty()) return tensors;
  const TensorVector crossed = CrossRows::apply(at::TensorList(defined), crossing);
  TensorVector results = tensors;
  auto next = crossed.begin();
  for (at::Tensor& result : results) result = result.defined() ? *next++ : result;
  return results;
}

// The values stay the same, so the gradient does.
struct Replace final : torch::autograd::Function<Replace> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& tensor,
                            const std::function<at::Tensor()>& place) {
    return alias_for(tensor, place());
  }
  static TensorVector backward(AutogradContext* /*context*/, const TensorVector& gradients) {
    return {gradients[0], at::Tensor()};
  }
};

}  // namespace

TensorVector enter_rows(const Placement& placement, const TensorVector& tensors,
                        const RowAxes& axes) {
  return cross(placement, tensors, axes, /*enters=*/true);
}

TensorVector leave_rows(const Placement& placement, const TensorVector& tensors,
                        const RowAxes& axes) {
  return cross(placement, tensors, axes, /*enters=*/false);
}

TensorVector by_rows(const Placement& placement, const TensorVector& inputs, const RowAxes& axes,
                     const TensorFunction& function, const RowAxes& result_axes, Layouts layouts) {
  const TensorVector rows = cross(placement, inputs, axes, /*enters=*/true, layouts);
  const TensorVector results = [&] {
    const DividedWork counted(*placement.partition);
    const BatchScope plain(nullptr);
    return function(rows);
  }();
  return cross(placement, results, result_axes, /*enters=*/false, layouts);
}

at::Tensor gather_differentiably(const at::Tensor& tensor) {
  if (!tensor.key_set().has(kKey)) return tensor;
  return Replace::apply(tensor, std::function([&] { return whole(tensor, "whole"); }));
}

at::Tensor mark_rows_differentiably(const at::Tensor& plain, const Placement& placement) {
  return Replace::apply(plain, std::function([&] {
                          const at::Tensor marked = mark_rows(plain, placement);
                          return marked.is_same(plain) ? mark_rows(plain.clone(), placement)
                                                       : marked;
                        }));
}

}  // namespace abreast::engine::sharding
