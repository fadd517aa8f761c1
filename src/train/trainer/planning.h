#pragma once

// Makes the plan for a model. All workers call these functions, and all get the same plan.
// `objective` is null for a prediction.

#include "core/plan/plan_file.h"
#include "runtime/worker/worker.h"
#include "train/model/model_spec.h"

namespace abreast::engine {

struct PlanResult {
  Graph graph;  // rewritten for the plan
  StoredPlan stored;
  PlanReport report;  // complete only in the worker that announces it
};

// Takes the plan that a file or the options pin, or else measures the devices and searches. Each
// worker leaves with its memory limit in force, and with all the cores if the plan gives it those.
// Throws Failure::memory if nothing fits.
PlanResult choose_plan(const Job& job, const ModelSpec& model, const Objective* objective,
                       Worker& worker);

// A replica on every device, for a model that the engine does not run itself.
PlanResult data_parallel_plan(const Job& job, const ModelSpec& model, const Objective* objective,
                              Worker& worker);

// Sends the plan to the supervisor, and returns whether this worker has a part in it.
bool announce_plan(const Job& job, const PlanResult& result, Worker& worker);

}  // namespace abreast::engine
