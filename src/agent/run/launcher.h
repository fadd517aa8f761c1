#pragma once

#include <optional>
#include <string>

#include "agent/run/attempt_builder.h"
#include "agent/run/checkpoint_manager.h"
#include "agent/run/preparation.h"
#include "agent/run/progress_writer.h"
#include "agent/run/replanning.h"
#include "agent/run/task.h"
#include "agent/supervisor/attempt.h"
#include "agent/supervisor/recovery.h"
#include "agent/supervisor/routing.h"

namespace abreast::engine {

// The chief's main loop. It starts one attempt after another, each from the newest state, until
// the job is done or another attempt would not help.
class Launcher final : private AttemptDelegate {
 public:
  struct Outputs {
    CheckpointManager* checkpoints = nullptr;  // for training
    SharedFile result;                         // for the trained weights, or the predictions
    // Returns the work of running a callback, which may take its time.
    std::function<std::function<CallbackReply()>(const CallbackRequest&, const Saved& result)>
        callback;
    int callback_file = -1;
    ProgressWriter* progress_writer = nullptr;
  };

  Launcher(const Chief& chief, Outputs outputs);

  // Returns what the leader said of the result. However it ends, no worker is left working.
  Saved run();
  // That of the last attempt.
  const Route& route() const { return routing_.route(); }

 private:
  // Returns whether the job is done.
  bool attempt();
  CheckpointPtr prepare_attempt();
  void note_start(const Checkpoint& from);
  void end_attempt();
  // Decides whether the survivors are to save their state, and to keep their processes.
  void choose_halt(const Fault& fault, RecoveryAction action);
  void recover(const Fault& given);
  void drop(int worker, const std::string& reason);

  void before_link_test() override;
  void take(int worker, WorkerMessage message) override;
  Status update() override;
  void take(PlanReport planned);
  void stop_if_wanted(bool can_save);
  void grant_staging_file();
  void take(Saved saved);
  void begin_callback(int worker, const CallbackRequest& callback);
  void update_callback();

  const PreparedJob& prepared_;
  WorkerGroup& group_;
  RunRecorder& recorder_;
  Console& console_;
  Outputs outputs_;
  AttemptBuilder attempts_;
  Quorum& quorum_;
  Routing routing_;
  Recovery recovery_;
  Replanning replanning_;
  int attempt_count_ = 0;
  Job job_;

  struct RunningCallback {
    int worker;
    std::shared_ptr<CallbackReply> reply;
    BackgroundTask background;
  };
  std::optional<RunningCallback> callback_;
  int64_t callback_ticks_ = 0;

  // What starts afresh with each attempt.
  struct State {
    Seconds began{0};
    Seconds link_test_began{0};
    Halt halt;                // how it is to end
    bool is_running = false;  // the workers have their plan, and take requests
    bool is_stopping = false;
    bool replans = false;  // once it has stopped
    bool was_cut_short = false;
    std::optional<std::pair<int, StagingFileRequest>> wanted;
    enum class Awaited {
      nothing,
      result,
      weights
    } awaited = Awaited::nothing;  // in a staging file
    std::optional<Saved> result;
  } state_;
};

}  // namespace abreast::engine
