#include "runtime/executor/parameter_store.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "kernels/matrix.h"

namespace abreast::engine {
namespace {

int64_t elements_of(const Graph& graph, const Bucket& bucket) {
  int64_t count = 0;
  for (const ParameterId id : bucket.parameters)
    count += kernels::padded(element_count(graph.parameters[id].shape));
  // The size is padded so that every shard is as long as the others, and a whole number of SIMD
  // vectors.
  return round_up(count, kernels::kColumnMultiple * std::ssize(bucket.devices));
}

int64_t held_elements(const Graph& graph, const std::vector<Bucket>& buckets, int device) {
  int64_t count = 0;
  for (const Bucket& bucket : buckets) {
    if (std::ranges::binary_search(bucket.devices, device)) count += elements_of(graph, bucket);
  }
  return count;
}

}  // namespace

ParameterStore::ParameterStore(const Graph& graph, const CommPlan& comm_plan,
                               const Options& options)
    : options_(options), entries_(graph.parameters.size()) {
  reserve(held_elements(graph, comm_plan.buckets, id()) * (options.with_gradients ? 2 : 1) +
          held_elements(graph, comm_plan.frozen, id()));
  for (const Bucket& bucket : comm_plan.buckets) {
    buckets_.push_back(allocate(graph, bucket, options.with_gradients));
  }
  for (const Bucket& bucket : comm_plan.statistics)
    statistics_.push_back(allocate(graph, bucket, false));
  for (const Bucket& bucket : comm_plan.frozen) allocate(graph, bucket, false);
}

ParameterStore::Flat ParameterStore::allocate(const Graph& graph, const Bucket& bucket,
                                              bool with_gradients) {
  Flat flat{.devices = bucket.devices};
  flat.size = elements_of(graph, bucket);
  int64_t first = 0;
  for (const ParameterId id : bucket.parameters) {
    const int64_t count = element_count(graph.parameters[id].shape);
    entries_[id].place = {.bucket = buckets_.size(), .elements = {first, first + count}};
    entries_[id].first_holder = bucket.devices.front();
    if (!graph.parameters[id].decays) flat.undecayed.push_back({first, first + count});
    first += kernels::padded(count);
  }
  if (!std::ranges::binary_search(bucket.devices, id())) return flat;

  flat.values = at::zeros({flat.size}, options());
  if (with_gradients) flat.gradients = at::zeros({flat.size}, options());
  for (const ParameterId id : bucket.parameters) {
    Entry& entry = entries_[id];
    const auto view = [&](const at::Tensor& whole) {
      return whole.slice(0, entry.place.elements.begin, entry.place.elements.end)
          .view(graph.parameters[id].shape);
    };
    entry.value = view(flat.values);
    if (with_gradients) entry.gradient = view(flat.gradients);
  }
  return flat;
}

// The tensor goes straight back to the allocator's cache, from which the buckets are then cut.
void ParameterStore::reserve(int64_t elements) const {
  if (!options_.device.is_cpu()) at::empty({elements}, options());
}

int64_t ParameterStore::weight_bytes() const {
  size_t bytes = 0;
  for (const Entry& entry : entries_) bytes += entry.value.defined() ? entry.value.nbytes() : 0;
  return static_cast<int64_t>(bytes);
}

void ParameterStore::clear_gradients() const {
  for (const Flat& bucket : buckets_) {
    if (bucket.gradients.defined()) bucket.gradients.zero_();
  }
}

StateRun ParameterStore::run(ParameterId id) const {
  const Entry& entry = entries_[id];
  return {.device = entry.first_holder,
          .elements = {0, entry.place.elements.size()},
          .tensor = entry.first_holder == options_.id ? entry.value.view(-1) : at::Tensor()};
}

Range ParameterStore::updated_by(const Flat& bucket, int device) const {
  if (!is_sharded()) return {0, bucket.size};
  return even_part(bucket.size, std::ssize(bucket.devices), rank_in(bucket.devices, device));
}

}  // namespace abreast::engine
