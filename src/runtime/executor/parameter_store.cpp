#include "runtime/executor/parameter_store.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "kernels/matrix.h"
#include "runtime/executor/elements.h"
#include "runtime/sharding/pool.h"
#include "runtime/sharding/pooled_tensor.h"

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

int64_t whole_bytes(const Graph& graph, const std::vector<Bucket>& buckets,
                    const ParameterStore::Options& options) {
  int64_t bytes = 0;
  for (const Bucket& bucket : buckets) {
    const ParameterId first = bucket.parameters.front();
    if (std::ranges::binary_search(bucket.devices, options.id) &&
        options.pooling.residence(first) == Residence::whole) {
      bytes += elements_of(graph, bucket) * graph.parameters[first].element.bytes;
    }
  }
  return bytes;
}

// What one worker has of a sharded parameter.
struct Shard {
  Range elements;
  int64_t bytes = 0;  // of each copy, aligned for any kernel
  bool has_gradient = false;
  int spares = 0;
  bool is_on_host = false;

  Shard(const Graph& graph, ParameterId id, const ParameterStore::Options& options) {
    const Pooling& pooling = options.pooling;
    const Parameter& parameter = graph.parameters[id];
    const int place = rank_in(pooling.group_of(options.id), options.id);
    elements = pooling.ranges(element_count(parameter.shape))[place];
    bytes = round_up(kernels::padded(elements.size()) * parameter.element.bytes, 256);
    has_gradient = options.with_gradients && parameter.role == Parameter::Role::trainable;
    if (has_gradient && pooling.residence(id) == Residence::sharded) spares = pooling.state_copies;
    is_on_host = pooling.residence(id) == Residence::on_host;
  }

  int64_t device_bytes() const {
    return is_on_host ? 0 : bytes * (1 + spares + (has_gradient ? 1 : 0));
  }
};

}  // namespace

ParameterStore::ParameterStore(const Graph& graph, const CommPlan& comm_plan,
                               const Options& options)
    : options_(options), entries_(graph.parameters.size()) {
  int64_t shard_bytes = 0;
  for (ParameterId id = 0; id < std::ssize(entries_); ++id) {
    entries_[id].name = graph.parameters[id].name;
    entries_[id].decays = graph.parameters[id].decays;
    shard_bytes += is_pooled(id) ? Shard(graph, id, options).device_bytes() : 0;
  }
  uncut_ = at::zeros({shard_bytes}, this->options().dtype(at::kByte));
  reserve(whole_bytes(graph, comm_plan.buckets, options) * (options.with_gradients ? 2 : 1) +
          whole_bytes(graph, comm_plan.frozen, options));
  for (const Bucket& bucket : comm_plan.buckets) {
    buckets_.push_back(allocate(graph, bucket, options.with_gradients));
  }
  for (const Bucket& bucket : comm_plan.statistics)
    statistics_.push_back(allocate(graph, bucket, false));
  for (const Bucket& bucket : comm_plan.frozen) allocate(graph, bucket, false);
}

ParameterStore::Flat ParameterStore::allocate_shard(const Graph& graph, ParameterId id) {
  const Parameter& parameter = graph.parameters[id];
  const Shard shard(graph, id, options_);
  const int64_t count = shard.elements.size();
  Flat flat{.devices = {options_.id}, .size = kernels::padded(count)};
  if (!parameter.decays) flat.undecayed.push_back({0, count});
  const auto cut = [&] {
    if (shard.is_on_host) return at::zeros({flat.size}, type_of(parameter));
    const at::Tensor bytes = std::exchange(uncut_, uncut_.slice(0, shard.bytes));
    return bytes.narrow(0, 0, shard.bytes).view(type_of(parameter)).narrow(0, 0, flat.size);
  };

  const int64_t size = element_count(parameter.shape);
  const auto layout = std::make_shared<sharding::ShardLayout>(sharding::ShardLayout{
      options_.pool, size, pooling().ranges(size), pooling().residence(id) != Residence::sharded});
  for (int spare = 0; spare < shard.spares; ++spare)
    layout->spare_shards.push_back(cut().narrow(0, 0, count));
  Entry& entry = entries_[id];
  entry.place = {.bucket = buckets_.size(), .elements = {0, count}};
  flat.values = cut();
  entry.own = {options_.id, shard.elements, flat.values.narrow(0, 0, count)};
  entry.value =
      sharding::make_pooled(layout, entry.own.tensor, parameter.shape, /*is_parameter=*/true);
  if (!shard.has_gradient) return flat;
  flat.gradients = cut();
  entry.gradient =
      sharding::make_pooled(layout, flat.gradients.narrow(0, 0, count), parameter.shape);
  return flat;
}

ParameterStore::Flat ParameterStore::allocate(const Graph& graph, const Bucket& bucket,
                                              bool with_gradients) {
  if (is_pooled(bucket.parameters.front())) return allocate_shard(graph, bucket.parameters.front());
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

  const at::TensorOptions kind = options().dtype(type_of(graph.parameters[bucket.parameters[0]]));
  flat.values = at::zeros({flat.size}, kind);
  if (with_gradients) flat.gradients = at::zeros({flat.size}, kind);
  for (const ParameterId id : bucket.parameters) {
    Entry& entry = entries_[id];
    const auto view = [&](const at::Tensor& whole) {
      return whole.slice(0, entry.place.elements.begin, entry.place.elements.end)
          .view(graph.parameters[id].shape);
    };
    entry.value = view(flat.values);
    entry.own = {options_.id, {0, entry.value.numel()}, entry.value.view(-1)};
    if (with_gradients) entry.gradient = view(flat.gradients);
  }
  return flat;
}

// The tensor goes straight back to the allocator's cache, from which the buckets are then cut.
void ParameterStore::reserve(int64_t bytes) const {
  if (!options_.device.is_cpu()) at::empty({bytes}, options().dtype(at::kByte));
}

int64_t ParameterStore::weight_bytes() const {
  size_t bytes = 0;
  for (const Entry& entry : entries_)
    bytes += entry.value.defined() ? entry.own.tensor.nbytes() : 0;
  return static_cast<int64_t>(bytes);
}

void ParameterStore::clear_gradients() const {
  for (const Flat& bucket : buckets_) {
    if (bucket.gradients.defined()) bucket.gradients.zero_();
  }
}

void ParameterStore::before_update() const {
  if (pool() != nullptr) pool()->before_update();
}

StateRun ParameterStore::own_run(ParameterId id) const {
  before_update();
  return entries_[id].own;
}

bool ParameterStore::answers_for(ParameterId id) const {
  return is_pooled(id) ? std::ranges::binary_search(pooling().groups.front(), options_.id)
                       : entries_[id].first_holder == options_.id;
}

std::vector<StateRun> ParameterStore::runs(ParameterId id) const {
  const Entry& entry = entries_[id];
  if (is_pooled(id)) return runs(entry.value);
  return {{entry.first_holder,
           {0, entry.place.elements.size()},
           answers_for(id) ? entry.own.tensor : at::Tensor()}};
}

std::vector<StateRun> ParameterStore::runs(const at::Tensor& pooled) const {
  sharding::PooledStorage& storage = *sharding::PooledStorage::of(pooled);
  const at::Tensor& shard = storage.read();
  std::vector<StateRun> runs;
  for (const int device : pooling().groups.front()) {
    runs.push_back({device, storage.layout()->ranges[runs.size()],
                    device == options_.id ? shard : at::Tensor()});
  }
  return runs;
}

Range ParameterStore::updated_by(const Flat& bucket, int device) const {
  if (!is_sharded()) return {0, bucket.size};
  return even_part(bucket.size, std::ssize(bucket.devices), rank_in(bucket.devices, device));
}

}  // namespace abreast::engine
