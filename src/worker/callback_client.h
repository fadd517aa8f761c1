#pragma once

#include "worker/checkpointing.h"

namespace abreast {

// How callbacks see and change what is being trained. Every worker of the plan makes these calls.
struct CallbackAccess {
  SaveWeights save;
  std::function<void(int descriptor)> load;  // weights and the optimizer's state
  // JSON with new values for some of a built-in optimizer's options.
  std::function<void(const std::string&)> amend_optimizer;
  ObjectState objects;
};

// The workers' side of a job's callbacks, which run in the chief's own process.
class CallbackClient {
 public:
  CallbackClient(Reviews reviews, Worker& worker, Optimizer& optimizer, CallbackAccess access)
      : reviews_(reviews), worker_(worker), optimizer_(optimizer), access_(std::move(access)) {}

  // Has the callbacks called, if the job has any for this kind of review, and makes the changes
  // that they have made. If they ask to stop, it calls `before_stopping` first, and returns true.
  bool consult(Review review, const std::function<void()>& before_stopping = {});

  // What a checkpoint must hold of the callbacks and of a program's objects; empty but in the lead.
  ByteTensors state() const;

 private:
  bool is_wanted(Review::Kind kind) const;
  // Copies the file that goes with a reply, which may be on another host.
  Descriptor download(const Reply& reply) const;

  Reviews reviews_;
  Worker& worker_;
  Optimizer& optimizer_;
  CallbackAccess access_;
  int64_t weights_step_ = 0;  // the next at which a step's callbacks need the weights
};

}  // namespace abreast
