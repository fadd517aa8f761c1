#pragma once

#include <string>
#include <vector>

#include "model/objective.h"
#include "model/optimizer.h"
#include "plan/plan_file.h"

#include "worker/own_code.h"
#include "worker/worker.h"

namespace abreast {

struct Subject {
  const Graph& graph;                        // before any rewrite
  std::vector<std::string> layers;           // in the model's order
  const Objective* objective = nullptr;      // null for prediction
  const OptimizerSpec* optimizer = nullptr;  // null unless it trains
  std::vector<PlaceRule> placement;          // which the options' rules come after
  std::function<Graph()> trace;              // see OwnModel
};

Subject subject_of(const OwnModel& model, const Objective* objective,
                   const OptimizerSpec* optimizer);

struct Decision {
  Graph graph;  // rewritten
  StoredPlan stored;
  Planned message;  // whole only in the worker that tells it
};

// Has the plan told, and returns whether this worker has a part in it.
bool tell_plan(const Job& job, const Decision& decision, Worker& worker);

// Settles the memory limits and the plan: as a file or the options pin it, or else by measuring.
// All workers call it, and all get the same plan. Each leaves with its limit in force, and with all
// the cores if the plan gives it those. Throws Failure::memory if nothing fits.
Decision decide(const Job& job, const Subject& subject, Worker& worker);

// Replicas on every device, with no measuring: for a graph that the engine does not run itself.
Decision replicate(const Job& job, const Subject& subject, Worker& worker);

}  // namespace abreast
