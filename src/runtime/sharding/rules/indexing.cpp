// Indexing by tensors. Where that picks rows from all over the batch, it runs whole, and its result
// is divided anew.

#include <ATen/ops/arange.h>
#include <ATen/ops/equal.h>

#include "runtime/sharding/operands.h"
#include "runtime/sharding/rule.h"

namespace abreast::engine::sharding {
namespace {

bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// Where the axes of self[indices] come from.
struct IndexLayout {
  std::vector<at::Tensor> by_axis;  // of self; a mask stands at each axis that it covers
  int64_t index_rank = 0;           // of the indices, broadcast together
  int64_t index_begin = 0;          // their place in the result
  bool has_mask = false;

  explicit IndexLayout(const OpCall& call) {
    for (const c10::IValue& item : call.arguments[1].toListRef()) {
      const at::Tensor index = item.isTensor() ? item.toTensor() : at::Tensor();
      const bool masks = index.defined() && is_mask(index);
      by_axis.insert(by_axis.end(), masks ? index.dim() : 1, index);
      has_mask |= masks;
      if (index.defined()) index_rank = std::max(index_rank, masks ? 1 : index.dim());
    }
    by_axis.resize(std::max<size_t>(by_axis.size(), call.tensor_at(0).dim()));
    const auto first = std::ranges::find_if(by_axis, &at::Tensor::defined);
    const auto gap = std::ranges::find_if_not(first, by_axis.end(), &at::Tensor::defined);
    if (std::ranges::none_of(gap, by_axis.end(), &at::Tensor::defined))
      index_begin = first - by_axis.begin();
  }

  int64_t kept_before(int64_t axis) const {
    return axis - std::ranges::count_if(std::span(by_axis).first(axis), &at::Tensor::defined);
  }
  int64_t result_axis(int64_t kept_axis) const {
    const int64_t place = kept_before(kept_axis);
    return place < index_begin ? place : place + index_rank;
  }
  int64_t result_rank() const { return kept_before(std::ssize(by_axis)) + index_rank; }
};

bool puts(const OpCall& call) {
  return call.arguments.size() > 2;
}

// Either the sharded axis of self is not indexed, or the indices are sharded and self is a table.
std::optional<Split> index_or_put(const OpCall& call) {
  const IndexLayout layout(call);
  if (call.lead == 0) {
    if (layout.by_axis[call.axis()].defined()) return std::nullopt;
    const int64_t axis = layout.result_axis(call.axis());
    Split split(call, {puts(call) ? call.axis() : axis});
    if (puts(call)) split.cut({2}, axis - layout.result_rank());
    return split.cut({0}, call.axis());
  }
  const int64_t index_end = layout.index_begin + layout.index_rank;
  const int64_t axis = (call.lead == 1 ? index_end : layout.result_rank()) + call.axis_from_end();
  if (layout.has_mask || axis < layout.index_begin || axis >= index_end) return std::nullopt;
  if (!puts(call)) return Split(call, {axis}).cut({1}, axis - index_end);
  if (!call["accumulate"].toBool()) return std::nullopt;
  return Split(call, {Split::kPartial})
      .cut({0}, Split::kPartial)
      .cut({1}, axis - index_end)
      .cut({2}, axis - layout.result_rank());
}

// The axis, counted from the end, along which an index is 0, 1, 2 and so on through all the rows.
std::optional<int64_t> counting_axis(const at::Tensor& index, int64_t size) {
  if (is_mask(index) || !is_whole(index) || index.numel() != size) return std::nullopt;
  const auto* const axis = std::ranges::find(index.sizes(), size);
  if (axis == index.sizes().end() ||
      !at::equal(whole(index, "").flatten(), at::arange(size, index.options()))) {
    return std::nullopt;
  }
  return axis - index.sizes().end();
}

// The arguments with this rank's rows of self, and with its indices and values cut along these
// axes.
Results local_arguments(const OpCall& call, const Placement& rows, int64_t index_axis,
                        int64_t value_axis) {
  const auto cut = [&](int64_t axis) {
    return [&, axis](const at::Tensor& tensor) {
      const int64_t own = axis < 0 ? axis + tensor.dim() : axis;
      return own >= 0 && tensor.size(own) == rows.size()
                 ? local_rows(tensor, rows.on_axis(own), "index")
                 : whole(tensor, "index");
    };
  };
  Results arguments(call.arguments.begin(), call.arguments.end());
  arguments[0] = local_rows(call.tensor_at(0), rows, "index");
  arguments[1] = map_tensors(arguments[1], cut(index_axis));
  if (puts(call) && value_axis < 0) arguments[2] = map_tensors(arguments[2], cut(value_axis));
  return arguments;
}

Results after_put(const OpCall& call, const Placement& rows, const Results& local) {
  return {call.schema.is_mutable() ? call.tensor_at(0) : from_local(local[0].toTensor(), rows)};
}

// x[arange(len(x)), labels], where each row picks from itself.
std::optional<Results> own_rows(const OpCall& call, const IndexLayout& layout) {
  const Placement& rows = *call.placement;
  const at::Tensor& counter = layout.by_axis[rows.axis];
  const std::optional<int64_t> from_end = counting_axis(counter, rows.size());
  if (!from_end || layout.has_mask) return std::nullopt;
  const int64_t axis = layout.index_begin + layout.index_rank + *from_end;
  Results arguments = local_arguments(call, rows, *from_end, axis - layout.result_rank());
  c10::impl::GenericList indices = arguments[1].toList();
  const at::Tensor own = indices.get(rows.axis).toTensor();
  indices.set(rows.axis, at::arange(own.numel(), own.options()).view(own.sizes()));
  const Results local = call_again(call, std::move(arguments));
  if (puts(call)) return after_put(call, rows, local);
  return Results{from_local(local[0].toTensor(), rows.on_axis(axis))};
}

// The rows that a mask picks stay where they are, so the ranks need only compare their counts.
Placement picked_rows(const Partition& partition, const at::Tensor& local_mask) {
  const at::Tensor mine = local_mask.count_nonzero().view(1);
  const at::Tensor all = mine.new_empty({std::ssize(partition.rows())});
  partition.mesh()
      .communicator("indexing by a mask", partition.size())
      .all_gather(mine, all)
      .wait();
  const at::Tensor counts = all.cpu();
  return {partition.with_shares({counts.const_data_ptr<int64_t>(), partition.rows().size()})};
}

// x[mask], where the mask is the only index and begins at the rows.
std::optional<Results> masked_rows(const OpCall& call, const IndexLayout& layout) {
  const Placement& rows = *call.placement;
  const at::Tensor& mask = layout.by_axis[0];
  const at::Tensor& self = call.tensor_at(0);
  if (call.arguments[1].toListRef().size() != 1 || rows.axis != 0 || rows.groups != 1 ||
      mask.dim() > self.dim() || mask.sizes() != self.sizes().slice(0, mask.dim())) {
    return std::nullopt;
  }
  Results arguments = local_arguments(call, rows, 0, 0);
  const at::Tensor local_mask = arguments[1].toListRef()[0].toTensor();
  if (!puts(call)) {
    const Placement picked = picked_rows(*rows.partition, local_mask);
    return Results{from_local(call_again(call, std::move(arguments))[0].toTensor(), picked)};
  }
  const at::Tensor& values = call.tensor_at(2);
  if (values.dim() > layout.result_rank()) return std::nullopt;
  if (values.dim() < layout.result_rank() || values.size(0) == 1) {
    arguments[2] = whole(values, "index_put");
  } else {
    const Placement picked = picked_rows(*rows.partition, local_mask);
    if (values.size(0) != picked.size()) return std::nullopt;
    arguments[2] = local_rows(values, picked, "index_put");
  }
  return after_put(call, rows, call_again(call, std::move(arguments)));
}

std::optional<Results> within_own_rows(const OpCall& call) {
  if (call.lead != 0 || !call.placement || (call.schema.is_mutable() && is_whole(call.tensor)))
    return std::nullopt;
  const IndexLayout layout(call);
  const at::Tensor& index = layout.by_axis[call.axis()];
  if (!index.defined()) return std::nullopt;
  return is_mask(index) ? masked_rows(call, layout) : own_rows(call, layout);
}

// These take self, an axis, a vector of indices, and perhaps a source.
std::optional<Split> by_vector(const OpCall& call) {
  const int64_t rank = call.tensor_at(0).dim();
  const int64_t along = c10::maybe_wrap_dim(call.arguments[1].toInt(), rank);
  const bool has_source = call.find("source").has_value();
  if (call.lead != 2 && call.axis() != along) {
    Split split(call, {call.axis()});
    return has_source ? split.cut({0, 3}, call.axis()) : split.cut({0}, call.axis());
  }
  if (call.lead == 0 || rank == 0) return std::nullopt;
  if (call.arguments.size() == 3) return Split(call, {along}).cut({2}, 0);
  if (!call.find("alpha")) return std::nullopt;
  return Split(call, {Split::kPartial}).cut({0}, Split::kPartial).cut({2}, 0).cut({3}, along);
}

}  // namespace

void add_index_rules(RuleTable& table) {
  constexpr std::string_view kIndexing = "index _unsafe_index index_put _index_put_impl";
  table.add(kIndexing, index_or_put);
  table.decompose(kIndexing, within_own_rows);
  table.add("index_select index_add index_copy index_fill", by_vector);
  table.selecting("index index_select");
}

}  // namespace abreast::engine::sharding
