#pragma once

#include "train/trainer/trainer.h"

namespace abreast::engine {

// The workers' side of a job's callbacks, which run in the chief's own process.
class CallbackClient {
 public:
  explicit CallbackClient(Trainer& trainer)
      : trainer_(trainer), worker_(trainer.worker()), objects_(trainer.spec().hooks.objects) {}

  // Has the callbacks called, if the job has any for this kind of request, and makes the changes
  // that they have made. If they ask to stop, it calls `before_stopping` first, and returns true.
  bool run(CallbackRequest request, const std::function<void()>& before_stopping = {});

  // What a checkpoint must hold of the callbacks and of a program's objects; empty but in the
  // leader.
  ByteTensors state() const;

 private:
  bool is_wanted(CallbackRequest::Kind kind) const;
  // Every worker sends its weights if they are needed. The reply is empty but in the leader.
  CallbackReply ask(CallbackRequest request);
  // Only the leader calls this.
  std::string own_state() const;
  // Copies the file that goes with a reply, which may be on another host.
  Descriptor download(const CallbackReply& reply) const;

  Trainer& trainer_;
  Worker& worker_;
  const ObjectState& objects_;
  int64_t weights_step_ = 0;  // the next at which a step's callbacks need the weights
};

}  // namespace abreast::engine
