#include "core/job/monitor.h"

#include <algorithm>
#include <cmath>

namespace abreast::engine {

MonitorDecision judge(const Monitoring& monitoring, MonitorState state, double score,
                      bool is_better_higher, int64_t step) {
  // Returns whether the score improves on the record.
  const auto follow = [&](MonitorState::Record& record, double usual_delta) {
    const double gain = is_better_higher ? score - record.score : record.score - score;
    const bool improves = std::isfinite(score) &&
                          (record.step == 0 || gain > monitoring.min_delta.value_or(usual_delta));
    record = improves ? MonitorState::Record{score, step}
                      : MonitorState::Record{record.score, record.step, record.waited + 1};
    return improves;
  };
  MonitorDecision verdict;
  verdict.is_best = follow(state.best, 0);
  verdict.stops = state.best.waited >= monitoring.stop_patience.value_or(INT64_MAX);
  follow(state.plateau, 1e-4);
  verdict.lowers_rate =
      !verdict.stops && state.plateau.waited >= monitoring.plateau_patience.value_or(INT64_MAX);
  if (verdict.lowers_rate) {
    state.plateau.waited = 0;
    state.rate_factor *= monitoring.plateau_factor.value_or(0.1);
  }
  verdict.state = state;
  return verdict;
}

double lowered_rate(const Monitoring& monitoring, const MonitorState& state, double first_rate) {
  return std::max(first_rate * state.rate_factor,
                  std::min(first_rate, monitoring.least_rate.value_or(0)));
}

}  // namespace abreast::engine
