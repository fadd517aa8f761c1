#pragma once

#include <optional>
#include <string>

#include "core/checkpoint/manifest.h"

namespace abreast::engine {

// What to do about one score as a run goes on. Patience counts the rows of the history.
struct Monitoring {
  std::string score;  // empty for val_loss, or loss without validation
  std::optional<double> min_delta;
  std::optional<int64_t> stop_patience;
  std::optional<int64_t> plateau_patience;
  std::optional<double> plateau_factor;
  std::optional<double> least_rate;
  bool keeps_best = false;

  bool is_on() const { return stop_patience || plateau_patience || keeps_best; }
};

struct MonitorDecision {
  MonitorState state;
  bool is_best = false;
  bool lowers_rate = false;
  bool stops = false;
};

// Keras' EarlyStopping and ReduceLROnPlateau. Every worker has the same bits of every score, so all
// come to the same decision without communicating.
MonitorDecision judge(const Monitoring& monitoring, MonitorState state, double score,
                      bool is_better_higher, int64_t step);

double lowered_rate(const Monitoring& monitoring, const MonitorState& state, double first_rate);

}  // namespace abreast::engine
