#pragma once

#include <optional>
#include <string>

#include "api/assignment.h"
#include "api/bulletin.h"
#include "api/keeper.h"
#include "api/preparation.h"
#include "supervisor/attempt.h"
#include "supervisor/muster.h"
#include "supervisor/recovery.h"
#include "supervisor/routing.h"

namespace abreast {

// The chief's work: one attempt after another, each from the last checkpoint, until the job is done
// or nothing more would help.
class Launcher final : private Client {
 public:
  struct Outputs {
    Keeper* keeper = nullptr;  // for training
    SharedFile result;         // for the trained weights, or the predictions
    // Returns the work of answering a review, which may take its time.
    std::function<std::function<Reply()>(const Review&, const Saved& result)> review;
    int review_file = -1;
    Bulletin* bulletin = nullptr;
  };

  Launcher(const PreparedJob& prepared, Fleet& fleet, Chronicle& chronicle, Console& console,
           Outputs outputs);

  // Returns what the lead said of the result. However it ends, no worker is left.
  Saved run(std::optional<Checkpoint> checkpoint = {});

 private:
  // Returns whether the job is done.
  bool attempt(const std::optional<Checkpoint>& checkpoint);
  void prepare_attempt(const std::optional<Checkpoint>& checkpoint);
  void end_attempt();
  void recover(const Fault& given);
  void drop(int worker, const std::string& reason);

  void before_link_test() override;
  void take(int worker, Message message) override;
  Status attend() override;
  void grant_draft();
  void take(Saved saved);
  void begin_review(int worker, const Review& review);
  void attend_to_review();

  const PreparedJob& prepared_;
  Fleet& fleet_;
  Chronicle& chronicle_;
  Console& console_;
  Outputs outputs_;
  Assignment assignment_;
  Muster muster_;
  Routing routing_;
  Recovery recovery_;
  int attempts_ = 0;
  Job job_;

  struct Reviewing {
    int worker;
    std::shared_ptr<Reply> reply;
    Chore chore;
  };
  std::optional<Reviewing> reviewing_;
  int64_t review_ticks_ = 0;

  // What starts afresh with each attempt.
  struct State {
    Seconds link_test_began{0};
    bool is_running = false;  // the workers have their plan, and take requests
    bool is_stopping = false;
    bool was_cut_short = false;
    std::optional<std::pair<int, DraftWanted>> wanted;
    enum class Awaited { nothing, result, weights } awaited = Awaited::nothing;  // in a draft
    std::optional<Saved> result;
  } state_;
};

}  // namespace abreast
