#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/shape.h"
#include "core/graph/graph.h"
#include "core/plan/pooling.h"

namespace abreast::engine {

enum class BatchNorm { global, local };

// Where a device is in an ascending group.
int rank_in(const Group& group, int device);

struct Replica {
  int device = 0;
  int64_t share = 0;  // samples of a full micro-batch
  int64_t most = 0;   // how far the share may grow during a run; 0 if it is pinned

  bool operator==(const Replica&) const = default;
};

// A run of nodes, and the devices that each hold a copy of it.
struct Stage {
  Range nodes;
  std::vector<Replica> replicas;
  bool recompute = false;  // keep only the inputs, and go forward again before going backward

  Group devices() const;  // in ascending order
  bool operator==(const Stage&) const = default;
};

// How replicas on the cores of one host take rows from each other within a training step.
struct Stealing {
  static constexpr int64_t kSharePerHalfZone = 4;  // so each can lose a quarter to either neighbour

  int64_t rows = 0;    // at a time; 0 if they cannot
  int64_t nodes = 0;   // that run before the rows are settled
  bool is_on = false;  // it costs a little, so it is on only while they wait for each other

  bool operator==(const Stealing&) const = default;
};

// How a job is laid over its devices. Plain data, and the same on every worker. One device, data
// parallelism, accumulation, a pipeline and a hybrid differ only in these numbers.
struct Plan {
  int64_t batch_size = 0;
  int64_t micro_batch_size = 0;
  std::vector<Stage> stages;  // in the graph's order; a device may hold several
  bool eager = false;         // stages run further ahead, so that transfers hide behind compute
  bool shard_optimizer = false;
  BatchNorm batch_norm = BatchNorm::global;
  int64_t bucket_bytes = int64_t{8} << 20;  // gradients are reduced in buckets of about this size
  bool overlap = false;  // whether a bucket is reduced while the backward pass still runs
  Pooling pooling;
  bool defers_weight_gradients = false;  // so that they fill a pipeline's gaps
  Stealing stealing;

  int64_t micro_batches() const { return divide_up(batch_size, micro_batch_size); }
  // The positions of a micro-batch within a batch of `size`, which may be a short one.
  Range micro_batch(int64_t index, int64_t size) const;
  // For each stage, how many micro-batches may be between its forward and its backward pass.
  std::vector<int64_t> windows() const;
  // For each stage, by how many micro-batches its deferred gradients follow its backward passes.
  std::vector<int64_t> delays() const;
  Group devices() const;  // those in use, in ascending order
  bool operator==(const Plan&) const = default;
};

// The window of a stage that has this many changes of devices after it.
constexpr int64_t window_before(int64_t hops, bool eager) {
  return 1 + (eager ? 2 : 1) * hops;
}

// Divides `total` in proportion to the weights, by largest remainder. A weight of 0 gets nothing.
std::vector<int64_t> apportion(int64_t total, std::span<const double> weights);

// Each replica's positions of a micro-batch, which may be shorter than a full one.
std::vector<Range> share_positions(const Stage& stage, Range micro_batch);
// Each replica's number of rows, in a batch that is not cut into micro-batches.
std::vector<int64_t> share_sizes(const Stage& stage, int64_t batch_size);

// For each place between nodes, from 0 to their count, whether a stage may begin there. It may not
// between two uses of one layer's moving statistics, which must move in one order.
std::vector<bool> possible_cuts(const Graph& graph);

bool has_statistics(const Graph& graph);
// Whether, in training, one sample's gradient may depend on the others.
bool needs_whole_batch(const Graph& graph, BatchNorm batch_norm);
// Whether its micro-batches must go through the graph layer by layer for that reason.
bool is_layerwise(const Graph& graph, const Plan& plan);

// Whether it is a pipeline whose gaps some of the graph's weight gradients could fill.
bool gains_from_deferring(const Graph& graph, const Plan& plan);

// Throws unless an option's list is empty, or has one entry for each device.
void check_one_for_each(std::string_view option, size_t entries, size_t devices);

// Throws unless the plan can run this graph on this many devices.
void check_plan(const Plan& plan, const Graph& graph, int device_count);

}  // namespace abreast::engine
