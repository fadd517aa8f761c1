#pragma once

#include <map>
#include <optional>

#include "core/plan/cost_model.h"
#include "core/plan/plan_choices.h"

namespace abreast::engine {

// Kinds of plan, simplest first.
enum class Family {
  one_device,
  all_cores,
  some_replicas,
  all_replicas,
  sharded,
  accumulation,
  recomputation,
  pipeline,
  hybrid,
};

Family family_of(const Plan& plan, const Profile& profile);

struct Search {
  // The best of each family that was tried: the fastest that fits, or else the nearest to fitting.
  std::map<Family, Candidate> best;
  std::optional<Family> chosen;  // nothing if none fits
};

// Finds the fastest plan that fits, preferring any that leaves batch statistics whole. A pure
// function. It tries plans in the order of a rough estimate until its effort is spent, which for a
// few devices is never; an effort of 1 is about a second.
Search find_plan(const CostModel& model, double effort = 1);

// The plan that the request spells out, if it leaves nothing to measure but memory.
std::optional<Plan> pinned_plan(const Graph& graph, const PlanRequest& request, int device_count);

// Sets how far each share may grow during the run without outgrowing its device's memory.
void allow_rebalancing(const CostModel& model, Plan& plan);

}  // namespace abreast::engine
