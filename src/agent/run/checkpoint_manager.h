#pragma once

#include <optional>

#include "agent/run/checkpoint_folder.h"
#include "agent/run/checkpoint_schedule.h"
#include "agent/run/run_folder.h"
#include "agent/run/run_recorder.h"
#include "agent/supervisor/worker_group.h"

namespace abreast::engine {

// Takes a training run's state from the workers to host memory and the disk, and finds the newest
// to go on from.
class CheckpointManager {
 public:
  struct Settings {
    Facts run;
    bool overwrite = false;
    RunDetails details;
    bool forces_resume = false;
    int64_t stream = 0;
  };

  CheckpointManager(const RunFolder& folder, const Job& job, Settings settings, WorkerGroup& group,
                    RunRecorder& recorder);
  CheckpointManager(const CheckpointManager&) = delete;
  CheckpointManager& operator=(const CheckpointManager&) = delete;
  ~CheckpointManager();

  // Takes up the newest sound checkpoint in --out. Throws if the folder holds another run.
  void read_folder();
  // The newest state of this run on any host. It has no step if there is none.
  CheckpointPtr newest();
  // The step of the last checkpoint that is known to be on the disk, or 0.
  int64_t saved_steps() const { return saved_steps_; }
  CheckpointSchedule& schedule() { return schedule_; }

  // Whether to ask the workers for their state now. It returns true once for each request.
  bool is_due();
  // It writes one checkpoint at a time. While it is busy, the leader waits for its next staging
  // file.
  bool is_busy() const { return draft_ != nullptr; }
  void begin(int worker, const StagingFileRequest& wanted);
  void take(const Saved& saved);
  void update();
  // The workers have been halted. Waits for a checkpoint that they had written whole.
  void end_attempt();
  // For a job that is about to end: puts the newest state on the disk, if it is not there.
  void save_newest();

  int64_t progress() const { return commit_ ? commit_->ticks() : 0; }
  int descriptor() const { return commit_ ? commit_->descriptor() : -1; }

 private:
  std::string changes_in(const Manifest& manifest) const;
  bool is_ours(const Holding& holding) const;
  void take_from(int task, bool is_live);
  Manifest stamped(Manifest manifest) const;
  void begin_saving(CheckpointPtr checkpoint, bool is_staged);
  void conclude(const std::function<void()>& wait);
  void fail(const std::string& problem);

  const RunFolder& run_folder_;
  CheckpointFolder folder_;
  Settings settings_;
  WorkerGroup& group_;
  Agent& agent_;
  RunRecorder& recorder_;
  CheckpointSchedule schedule_;
  int64_t began_;
  int64_t saved_steps_ = 0;
  CheckpointPtr unsaved_;  // an attempt has begun from it, and it is not on the disk
  bool is_requested_ = false;
  Seconds pause_began_{0};

  // These are of the one that is on its way.
  CheckpointPtr draft_;
  bool is_for_disk_ = false;
  RunRecords records_;
  std::optional<BackgroundTask> commit_;
};

}  // namespace abreast::engine
