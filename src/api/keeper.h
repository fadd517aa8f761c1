#pragma once

#include <optional>

#include "api/chronicle.h"
#include "api/run_folder.h"
#include "checkpoint/folder.h"
#include "supervisor/fleet.h"

namespace abreast {

// Sees a training run's checkpoints from the workers to the disk, and back.
class Keeper {
 public:
  struct Settings {
    Facts run;
    std::optional<Seconds> interval;  // nothing for the default
    bool counts_steps = false;        // then the workers need not be asked
    bool overwrite = false;
    RunDetails details;
    bool forces_resume = false;
    int64_t stream = 0;
  };

  Keeper(const RunFolder& folder, Settings settings, Fleet& fleet, Chronicle& chronicle);
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper();

  // The newest sound checkpoint, if this run has one. Throws if the folder holds another run.
  std::optional<Checkpoint> restore();
  // The last that is known to be on the disk; 0 for none.
  int64_t saved_steps() const { return saved_steps_; }
  int64_t stream() const { return settings_.stream; }

  // Whether to ask the workers for one now. It says so once in each interval.
  bool is_due();
  // One at a time: while it is busy, the lead waits for its next draft.
  bool is_busy() const { return manifest_.has_value(); }
  void begin(int worker, const DraftWanted& wanted);
  void take(const Saved& saved);
  void attend();
  // The workers have been halted. Waits for a checkpoint that they had written whole.
  void end_attempt();

  int64_t progress() const { return commit_ ? commit_->ticks() : 0; }
  int descriptor() const { return commit_ ? commit_->descriptor() : -1; }

 private:
  void check_details(const Manifest& manifest) const;
  void conclude(const std::function<void()>& wait);
  void fail(const std::string& problem);

  const RunFolder& run_folder_;
  CheckpointFolder folder_;
  Settings settings_;
  Fleet& fleet_;
  Chronicle& chronicle_;
  int64_t saved_steps_ = 0;
  bool has_restored_ = false;
  Seconds last_request_;
  Seconds pause_{0};  // for which the last one held up the workers

  std::optional<Manifest> manifest_;  // of the one that is on its way
  std::shared_ptr<Descriptor> draft_;
  RunRecords records_;
  std::optional<Chore> commit_;
};

}  // namespace abreast
