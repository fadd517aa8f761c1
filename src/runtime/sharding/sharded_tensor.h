#pragma once

#include <optional>

#include "runtime/sharding/storage.h"

// Makes sharded tensors, and takes them apart. None of this is seen by autograd; boundary.h has the
// differentiable forms.
namespace abreast::engine::sharding {

// A tensor that has these rows here. They must be dense, with their axes in the same order in
// memory on every rank. An axis that has one position here is taken to be the outermost.
at::Tensor make_sharded(const at::Tensor& local, const Placement& placement);
// The same, from rows in any layout. The result is contiguous, or has the given dense strides. A
// batch of one row cannot be divided, and is gathered.
at::Tensor from_local(const at::Tensor& local, const Placement& placement);
at::Tensor from_local(const at::Tensor& local, const Placement& placement, at::IntArrayRef strides);
// Strides on which ranks agree, however few rows each has. If the rows are the first axis, they are
// outermost and the other axes keep their order. Otherwise the strides are contiguous.
c10::DimVector strides_like(const at::Tensor& rows, int64_t axis, int64_t size);
// An uninitialised tensor. The strides are the whole batch's, and must be dense.
at::Tensor empty_sharded(at::IntArrayRef sizes, at::IntArrayRef strides, const Placement& placement,
                         const at::TensorOptions& options);
// An uninitialised tensor that is laid out as `model`, which has `rows` rows.
at::Tensor sharded_like(const at::Tensor& model, const Placement& placement, int64_t rows);
// The sum of the ranks' tensors, which must have the same layout.
at::Tensor make_partial(const at::Tensor& local, const PartitionPtr& partition);
// A plain tensor, marked so that operators divide their work on it. It shares the tensor's memory
// if that is dense, and is otherwise returned as it is.
at::Tensor mark_rows(const at::Tensor& plain, const Placement& placement);

// It is empty for a plain or partial tensor, and for a view that cuts across the rows.
std::optional<Placement> placement_of(const at::Tensor& tensor);
bool is_partial(const at::Tensor& tensor);
// Whether this rank has all of its values.
bool is_whole(const at::Tensor& tensor);

// A plain alias of all of any tensor, or a copy of a pooled one. It is a collective, unless the
// tensor is whole already.
at::Tensor whole(const at::Tensor& tensor, std::string_view operation);
// This rank's rows of any tensor. It is gathered first if it lies otherwise.
at::Tensor local_rows(const at::Tensor& tensor, const Placement& placement,
                      std::string_view operation);
// What local_rows() would be like for a rank with `rows` rows. It is filled with `value`, unless
// the tensor is whole.
at::Tensor stand_in_rows(const at::Tensor& tensor, const Placement& placement, int64_t rows,
                         int value);
// This rank's term of any tensor, such that the terms of all ranks add up to it. It is undefined
// where that is zero.
at::Tensor local_term(const at::Tensor& tensor, const Partition& partition,
                      std::string_view operation);

// Makes whole those of these tensors that every rank lists, in any order. It begins with the
// smallest, and stops before they exceed `most_bytes` on any rank.
void make_whole_together(const std::vector<at::Tensor>& tensors, Communicator& group,
                         c10::Device device, double most_bytes);

}  // namespace abreast::engine::sharding
