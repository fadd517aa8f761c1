#pragma once

// plan.json. docs/formats.md describes it.

#include <string>
#include <vector>

#include "base/fields.h"
#include "core/graph/rewrites.h"
#include "core/plan/plan.h"
#include "core/plan/profile.h"

namespace abreast::engine {

inline constexpr int kPlanFormat = 1;

struct StoredPlan {
  Rewrites rewrites;
  Plan plan;
  std::vector<std::string> devices;  // names, by id
};

// As it would be run: a plan for all the cores has that one device.
StoredPlan store_plan(Plan plan, const Rewrites& rewrites, const Profile& profile);

Json plan_json(const StoredPlan& stored, const Graph& graph);
std::string plan_text(const StoredPlan& stored, const Graph& graph);

// A plan's file, read as far as it can be without the model.
struct PlanFile {
  StoredPlan stored;
  std::vector<std::string> nodes;  // of all its stages

  // Throws unless it is a plan for this graph.
  void check(const Graph& graph, const std::string& name) const;
};
PlanFile read_plan(std::string_view text, const std::string& name);

// Shared with profiles.
Json rewrites_json(const Rewrites& rewrites);
Rewrites read_rewrites(const Field& file);

}  // namespace abreast::engine
