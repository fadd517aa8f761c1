#pragma once

#include "runtime/sharding/sharded_tensor.h"

// Where code that knows only plain tensors meets sharded ones, with autograd on both sides.
namespace abreast::engine::sharding {

// For each tensor, the axis that holds the batch's rows. A tensor that has none is shared by all
// the rows, as a weight is, and so its gradient is a partial sum.
using RowAxes = std::vector<std::optional<int64_t>>;
using TensorFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

// Whether a function lays out its results and its gradients in the same way on every rank that has
// two rows or more. If that is not known, they may have to be copied into one layout.
enum class Layouts { unknown, alike };

// Calls a function that treats the samples apart on this rank's rows, and returns its results as
// the whole batch's. A rank with no rows calls it on a stand-in row, which counts for nothing.
// Undefined tensors pass as they are. `result_axes` holds the last entry for any further results.
std::vector<at::Tensor> by_rows(const Placement& placement, const std::vector<at::Tensor>& inputs,
                                const RowAxes& axes, const TensorFunction& function,
                                const RowAxes& result_axes = {0},
                                Layouts layouts = Layouts::unknown);

// The two halves of that.
std::vector<at::Tensor> enter_rows(const Placement& placement,
                                   const std::vector<at::Tensor>& tensors, const RowAxes& axes);
std::vector<at::Tensor> leave_rows(const Placement& placement,
                                   const std::vector<at::Tensor>& tensors, const RowAxes& axes);

// A plain tensor with all of a tensor's values.
at::Tensor gather_differentiably(const at::Tensor& tensor);
// mark_rows(), through which gradients flow.
at::Tensor mark_rows_differentiably(const at::Tensor& plain, const Placement& placement);

}  // namespace abreast::engine::sharding
