#pragma once

// Fills in the parts of a PlanReport that are only for people to read.

#include "core/job/messages.h"
#include "core/plan/planner.h"

namespace abreast::engine {

// Lists the devices of the report's committed plan, and notes those that have no work. `why_idle`
// is the reason for any that the plan leaves out, and is empty if the explanation will give one.
void add_devices(PlanReport& report, const Profile& profile, const std::string& why_idle);

// Adds the measurements, and why the search chose as it did.
void add_explanation(PlanReport& report, const CostModel& model, const Search& search);

}  // namespace abreast::engine
