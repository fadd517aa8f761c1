#pragma once

#include "runtime/device/tensor_log.h"
#include "train/checkpoint/checkpoint.h"
#include "train/model/model_spec.h"

namespace abreast::engine {

// Lets one replica write a checkpoint of the last step that it has committed, from the middle of
// the next. A step leaves the weights and the optimizer alone until its update, so nothing large
// has to be copied: it is enough to undo what the forward pass and the user's code have changed.
class LiveState final : public Rescuer {
 public:
  LiveState(const ModelPart& model, const Optimizer& optimizer, const BestWeights* best,
            const ObjectState& objects, bool has_user_code);
  LiveState(const LiveState&) = delete;
  LiveState& operator=(const LiveState&) = delete;
  ~LiveState() override { model_.worker().rescuer = nullptr; }

  // Call this between two steps. `summary` lacks its epochs, which add_epoch() has been given.
  void mark(StepMark summary, double step_seconds);
  // The weights are about to change. The mark outlives that only if they were cheap to copy.
  void before_update();
  // Something has changed that cannot be undone.
  void forget() { mark_.reset(); }

  void add_epoch(const EpochEnded& ended) { epochs_.push_back(ended); }
  // What later marks hold of the callbacks, which run in another process.
  void set_callbacks(std::string state);

  std::optional<StepMark> offer() const override;
  void rescue(int descriptor) override;

 private:
  struct Mark {
    StepMark summary;
    size_t epochs = 0;
    std::shared_ptr<const std::string> callbacks;
  };

  const ModelPart& model_;
  const Optimizer& optimizer_;
  const BestWeights* best_;
  const ObjectState& objects_;
  std::vector<TensorLog::Item> weights_;
  size_t largest_weight_ = 0;
  std::vector<EpochEnded> epochs_;
  std::shared_ptr<const std::string> callbacks_;
  std::optional<Mark> mark_;
  TensorLog log_;
};

}  // namespace abreast::engine
