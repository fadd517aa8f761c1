#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "core/plan/planner.h"

namespace abreast::engine {

// Why the planner chose as it did.
struct Explanation {
  struct Rejected {
    std::string candidate;
    std::string reason;
    double step_seconds = 0;  // 0 if it was not tried
  };
  struct Idle {
    int device = 0;
    std::string reason;
    bool is_handicapped = false;    // it was slow or full when it was measured
    int64_t paying_batch_size = 0;  // 0 if none was found

    std::string text() const;
  };

  std::string family;
  Candidate chosen;
  double speed_up = 0;  // over the best single device; 0 if none can hold the model
  std::vector<Rejected> rejected;
  std::vector<Idle> idle;
  std::vector<std::string> advice;
};

// The search must have found a plan. This plans again for other batch sizes and options.
Explanation explain(const CostModel& model, const Search& search);

// The error for a search that found no plan, with the memory that is needed and the remedies.
Error does_not_fit(const CostModel& model, const Search& search, const std::string& optimizer);

// What `abreast plan` prints.
std::string explanation_text(const CostModel& model, const Explanation& explanation);
std::string explanation_json(const CostModel& model, const Explanation& explanation);

}  // namespace abreast::engine
