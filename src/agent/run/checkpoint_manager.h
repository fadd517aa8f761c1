#pragma once

#include <optional>

#include "agent/run/checkpoint_folder.h"
#include "agent/run/run_folder.h"
#include "agent/run/run_recorder.h"
#include "agent/supervisor/worker_group.h"

namespace abreast::engine {

// Takes a training run's checkpoints from the workers to the disk, and finds the one to resume
// from.
class CheckpointManager {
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

  CheckpointManager(const RunFolder& folder, Settings settings, WorkerGroup& group,
                    RunRecorder& recorder);
  CheckpointManager(const CheckpointManager&) = delete;
  CheckpointManager& operator=(const CheckpointManager&) = delete;
  ~CheckpointManager();

  // The newest sound checkpoint, if this run has one. Throws if the folder holds another run.
  std::optional<Checkpoint> restore();
  // The step of the last checkpoint that is known to be on the disk, or 0.
  int64_t saved_steps() const { return saved_steps_; }
  int64_t stream() const { return settings_.stream; }

  // Whether to ask the workers for a checkpoint now. It returns true once in each interval.
  bool is_due();
  // It writes one checkpoint at a time. While it is busy, the leader waits for its next staging
  // file.
  bool is_busy() const { return manifest_.has_value(); }
  void begin(int worker, const StagingFileRequest& wanted);
  void take(const Saved& saved);
  void update();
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
  WorkerGroup& group_;
  RunRecorder& recorder_;
  int64_t saved_steps_ = 0;
  bool has_restored_ = false;
  Seconds last_request_;
  Seconds pause_{0};  // for which the last one held up the workers

  std::optional<Manifest> manifest_;  // of the one that is on its way
  std::shared_ptr<Descriptor> staging_file_;
  RunRecords records_;
  std::optional<BackgroundTask> commit_;
};

}  // namespace abreast::engine
