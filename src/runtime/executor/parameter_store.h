#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/graph/graph.h"
#include "core/plan/comm_plan.h"

namespace abreast::engine {

namespace sharding {
class Pool;
}

// A run of the elements of a parameter, or of state like it, and one device that has them.
struct StateRun {
  int device = 0;
  Range elements;
  at::Tensor tensor;  // flat; defined only on that device
};

// One worker's copy of the parameters that its stages use, all zero at first. They lie side by side
// in flat buckets, so that one collective reduces, and one kernel updates, a whole bucket.
//
// Of a parameter that is pooled, it has this worker's shard, in a bucket that is this worker's
// alone. So whatever works on buckets need not know of the pool.
class ParameterStore {
 public:
  struct Options {
    int id = 0;  // of this worker's device
    c10::Device device = c10::kCPU;
    bool with_gradients = true;
    bool shard_optimizer = false;
    Pooling pooling;
    std::shared_ptr<sharding::Pool> pool;  // null unless that shards any parameter
  };

  // The tensors are undefined unless this worker is among the devices.
  struct Flat {
    Group devices;
    int64_t size = 0;
    at::Tensor values;
    at::Tensor gradients;
    std::vector<Range> undecayed;  // in ascending order
  };

  // Where a trainable parameter lies.
  struct Place {
    size_t bucket = 0;
    Range elements;
  };

  ParameterStore(const Graph& graph, const CommPlan& comm_plan, const Options& options);

  int id() const { return options_.id; }
  at::TensorOptions options() const {
    return at::TensorOptions(at::kFloat).device(options_.device);
  }
  bool is_sharded() const { return options_.shard_optimizer; }
  int64_t weight_bytes() const;
  void clear_gradients() const;
  // Call this before making long-lived tensors with that many bytes in all. A GPU's allocator
  // would otherwise put buckets of 8 MiB into segments of 20, and lose a fifth of the memory.
  void reserve(int64_t bytes) const;

  sharding::Pool* pool() const { return options_.pool.get(); }
  const Pooling& pooling() const { return options_.pooling; }
  bool is_pooled(ParameterId id) const { return pooling().residence(id) != Residence::whole; }
  // Call this before writing to the buckets.
  void before_update() const;

  // Views in the logical layout, or pooled tensors; undefined if this worker has none.
  const at::Tensor& value(ParameterId id) const { return entries_[id].value; }
  const at::Tensor& gradient(ParameterId id) const { return entries_[id].gradient; }
  // The elements that this worker holds, to read or to write, and runs that cover them all once.
  // All workers of a pool must call these together.
  StateRun own_run(ParameterId id) const;
  std::vector<StateRun> runs(ParameterId id) const;
  // Those of any contiguous pooled tensor.
  std::vector<StateRun> runs(const at::Tensor& pooled) const;
  // Whether this worker has one of those runs, and so counts its elements in a sum over all.
  bool answers_for(ParameterId id) const;
  const Place& place(ParameterId id) const { return entries_[id].place; }
  int64_t parameter_count() const { return std::ssize(entries_); }
  const std::string& name(ParameterId id) const { return entries_[id].name; }
  bool decays(ParameterId id) const { return entries_[id].decays; }

  // As the communication plan lists them.
  const std::vector<Flat>& buckets() const { return buckets_; }
  const std::vector<Flat>& statistics() const { return statistics_; }
  // The part of a bucket that one of its devices updates: all of it, unless the optimizer is
  // sharded.
  Range updated_by(const Flat& bucket, int device) const;

 private:
  struct Entry {
    at::Tensor value;
    at::Tensor gradient;
    StateRun own;
    Place place;
    int first_holder = 0;
    std::string name;
    bool decays = true;
  };

  Flat allocate(const Graph& graph, const Bucket& bucket, bool with_gradients);
  Flat allocate_shard(const Graph& graph, ParameterId id);

  Options options_;
  std::vector<Entry> entries_;
  // Shards have odd sizes, and a GPU's allocator would lose up to a third of its memory between
  // them. So they are all cut from one allocation, of which this is the rest.
  at::Tensor uncut_;
  std::vector<Flat> buckets_;
  std::vector<Flat> statistics_;
};

}  // namespace abreast::engine
