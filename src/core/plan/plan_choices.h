#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/plan/prediction.h"
#include "core/plan/replica_group.h"

namespace abreast::engine {

// The choices that make a plan. Shares and recomputation follow from them.
struct PlanChoices {
  std::vector<const ReplicaGroup*> groups;  // one for each stage
  std::vector<int64_t> cuts;                // where each stage begins, and the last one ends
  int64_t micro_batch_size = 0;
  bool eager = false;
  bool shard_optimizer = false;
  // 0: a stage is recomputed if that helps it. Otherwise every stage is cut into this many
  // recomputed ones on the same devices, which saves memory even with one micro-batch (Chen et
  // al. 2016, "Training deep nets with sublinear memory cost").
  int64_t segments = 0;
};

struct Candidate {
  Plan plan;
  Prediction prediction;
};

Candidate realize(const CostModel& model, const PlanChoices& choices);

// Sets the cuts that make the slowest stage fastest. If none fit, returns false and sets those that
// spread the weights as the memory is spread. O(stages log nodes log time).
bool find_cuts(const CostModel& model, PlanChoices& choices);

// Tries every way to cut a few nodes. With more, moves one cut at a time for as long as the whole
// prediction gets better, which also weighs what find_cuts() cannot: traffic, bubbles and updates.
// Only nodes that are `movable` change stage. Each plan that it tries takes one from `tries`.
Candidate refine_cuts(const CostModel& model, PlanChoices choices,
                      const std::function<bool(NodeId)>& movable, int64_t& tries);

// Likewise for shares and recomputation, which realize() sets for each stage on its own: replicas
// that line up with those of the next stage, for one, have less to pass on.
Candidate refine_stages(const CostModel& model, Candidate candidate, int64_t& tries);

}  // namespace abreast::engine
