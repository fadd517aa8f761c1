#pragma once

// A checkpoint's manifest.json. docs/formats.md describes it.

#include <string>
#include <vector>

#include "base/error.h"
#include "base/facts.h"
#include "core/checkpoint/loss_scale.h"
#include "core/report/report.h"

namespace abreast::engine {

inline constexpr int kCheckpointFormat = 1;

// What early stopping, keeping the best, and lowering the rate have seen so far.
struct MonitorState {
  struct Record {
    double score = 0;
    int64_t step = 0;    // at which it was set; 0 if there is none yet
    int64_t waited = 0;  // validations since
  };
  Record best;
  Record plateau;
  double rate_factor = 1;
};

// Where training stands, just after a step. Whatever ends an epoch is still to come, even after the
// epoch's last step, so a run can go on from any position in the same way.
struct Position {
  int64_t steps = 0;
  int64_t optimizer_iterations = 0;  // more than the steps, if the model came with some
  std::vector<double> epoch_totals;  // a sum and a count for each score, over this epoch so far
  double epoch_seconds = 0;
  MonitorState monitor;
  LossScale loss_scale;
};

// What a run is known by beside its facts. A checkpoint may lack any of it.
struct RunDetails {
  Facts code;      // of a program: its functions, their settings, and its data's content
  Facts optional;  // the same, where only those are compared that both sides have
  Facts tuning;    // these may change, so long as steps are left that they apply to
  std::string length;
};

// The first differences that keep a command from going on with a run; empty if there are none.
std::string describe_changes(const RunDetails& stored, const RunDetails& now, bool has_finished);

struct Manifest {
  Facts run;
  RunDetails details;
  int64_t stream = 0;  // of random numbers, among those of the run's seed
  int64_t began = 0;   // when the run took its first step, in milliseconds since 1970; 0 if unknown
  Position position;
  int64_t micro_batch_size = 0;  // if that is part of the mathematics; otherwise 0
  std::vector<EpochRecord> history;
  std::vector<double> epoch_seconds;
  std::string state_checksum;
};

// What a later version wrote is not damaged, and must not be passed over.
class LaterFormat : public Error {
 public:
  explicit LaterFormat(Error error) : Error(std::move(error)) {}
};

// The text holds a checksum of itself.
std::string manifest_text(const Manifest& manifest);
Manifest read_manifest(std::string text, const std::string& name);

}  // namespace abreast::engine
