#pragma once

#include <cstdint>
#include <vector>

#include "core/graph/graph.h"
#include "core/plan/cost_table.h"
#include "core/plan/network.h"
#include "core/plan/profile.h"
#include "core/plan/request.h"

namespace abreast::engine {

// What a plan leaves free on every device, for its transport and for saving the model.
inline constexpr int64_t kTransportBytes = int64_t{1} << 20;

// A stage, as far as the cost of one of its replicas goes.
struct Load {
  Range nodes;
  int64_t window = 1;
  int64_t shards = 1;  // of the optimizer's state
  bool recompute = false;
  bool is_alone = false;  // all stages are on the same replicas, so nothing is ever in transit
  int64_t segments = 1;   // a guess at the effect of cutting it into this many recomputed stages
};

struct Footprint {
  double state = 0;    // weights, gradients and the optimizer's state
  double held = 0;     // for the micro-batches in the window
  double working = 0;  // only while the stage runs

  double total() const { return state + held + working; }
};

// The time and memory that parts of one graph take on one profile's devices.
class CostModel {
 public:
  CostModel(const Graph& graph, const Profile& profile, const PlanRequest& request);

  const Graph& graph() const { return graph_; }
  const Profile& profile() const { return profile_; }
  const PlanRequest& request() const { return request_; }
  const Network& network() const { return network_; }
  int64_t node_count() const { return std::ssize(graph_.nodes); }
  bool can_cut(int64_t place) const { return possible_cuts_[place]; }

  // Scaled by the device's speed, and with the loss if the nodes are the last.
  CostTable::Cost cost(int device, Range nodes, int64_t samples) const;
  // Both passes of one micro-batch.
  double seconds(int device, const Load& load, int64_t samples) const;
  Footprint footprint(int device, const Load& load, int64_t samples) const;
  double budget(int device) const;

  struct Weights {
    double bytes = 0;
    double trainable_bytes = 0;
  };
  Weights weights(Range nodes) const;
  // Trainable weights that both the nodes before a place and those after it use.
  double tied_bytes(int64_t place) const;
  // Of one sample's values, from the nodes before a place to those after it.
  double crossing_bytes(int64_t place) const { return crossing_[place]; }
  // The first node that makes any of those values.
  int64_t earliest_source(int64_t place) const { return earliest_source_[place]; }
  // What one sample holds between the nodes' backward pass and their weights' deferred gradients.
  double deferred_bytes(Range nodes) const;
  // How often the nodes exchange the batch's statistics in a pass.
  int64_t statistics_count(Range nodes) const {
    return statistics_[nodes.end] - statistics_[nodes.begin];
  }
  // Whether a plan with micro-batches of this size takes them through the graph layer by layer.
  bool is_layerwise(int64_t micro_batch_size) const {
    return micro_batch_size < request_.batch_size && needs_whole_batch_;
  }
  // Of the users' code in the nodes, and in the loss if they are the last.
  Traffic traffic(Range nodes) const;

 private:
  struct Tie {  // a parameter's use by `node`, when `earlier` was the last to use it
    int64_t earlier;
    int64_t node;
    Weights weights;
  };

  void sum_parameters();
  std::vector<double> trace_values();
  void add_returning(ValueId value, int64_t maker, int64_t reader);

  const Graph& graph_;
  const Profile& profile_;
  const PlanRequest& request_;
  Network network_;
  std::vector<bool> possible_cuts_;
  std::vector<CostTable> tables_;
  // By place between nodes. The first four are sums over the nodes before it.
  std::vector<Weights> weights_;
  std::vector<int64_t> statistics_;
  std::vector<Traffic> traffic_{1};
  std::vector<int64_t> input_readers_;
  std::vector<double> crossing_;
  std::vector<double> returning_;  // gradients of those values, if each reader sends its own
  std::vector<int64_t> earliest_source_;
  std::vector<Tie> ties_;
  double input_bytes_ = 0;
  bool needs_whole_batch_ =
      request_.training ? needs_whole_batch(graph_, request_.batch_norm) : graph_.mixes_samples();
};

}  // namespace abreast::engine
