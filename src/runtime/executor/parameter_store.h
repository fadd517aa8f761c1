#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/graph/graph.h"
#include "core/plan/comm_plan.h"

namespace abreast::engine {

// A run of the elements of a parameter, or of state like it, and one device that has them.
struct StateRun {
  int device = 0;
  Range elements;
  at::Tensor tensor;  // flat; defined only on that device
};

// One worker's copy of the parameters that its stages use, all zero at first. They lie side by side
// in flat buckets, so that one collective reduces, and one kernel updates, a whole bucket.
class ParameterStore {
 public:
  struct Options {
    int id = 0;  // of this worker's device
    c10::Device device = c10::kCPU;
    bool with_gradients = true;
    bool shard_optimizer = false;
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
  // Call this before making long-lived tensors with that many values in all. A GPU's allocator
  // would otherwise put buckets of 8 MiB into segments of 20, and lose a fifth of the memory.
  void reserve(int64_t elements) const;

  // Views in the logical layout; undefined if this worker has none.
  const at::Tensor& value(ParameterId id) const { return entries_[id].value; }
  const at::Tensor& gradient(ParameterId id) const { return entries_[id].gradient; }
  StateRun run(ParameterId id) const;
  const Place& place(ParameterId id) const { return entries_[id].place; }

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
    Place place;
    int first_holder = 0;
  };

  Flat allocate(const Graph& graph, const Bucket& bucket, bool with_gradients);

  Options options_;
  std::vector<Entry> entries_;
  std::vector<Flat> buckets_;
  std::vector<Flat> statistics_;
};

}  // namespace abreast::engine
