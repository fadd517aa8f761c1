#pragma once

// The four commands. Each throws Error, or Interrupted after a signal. In a job of several tasks
// only the chief has a result.

#include <optional>

#include "agent/run/options.h"
#include "agent/run/preparation.h"
#include "core/report/report.h"

namespace abreast::engine {

// There is no result either if --out already holds this run, finished.
std::optional<RunReport> train(const Options& options, const Environment& environment);
// The scores are the report's one entry of history.
std::optional<RunReport> evaluate(const Options& options, const Environment& environment);
std::optional<RunReport> predict(const Options& options, const Environment& environment);
// Measures and explains, and trains nothing.
std::optional<PlanReport> plan(const Options& options, const Environment& environment);

}  // namespace abreast::engine
