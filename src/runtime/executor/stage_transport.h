#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "core/plan/schedule.h"
#include "runtime/comm/communicator.h"
#include "runtime/executor/stage_run.h"

namespace abreast::engine {

// Passes values and gradients between stages, whose replicas may divide the samples differently.
class StageTransport {
 public:
  // `devices` are the members of `group`, and `store` says which of them this is.
  StageTransport(const Graph& graph, const ParameterStore& store, Communicator& group,
                 Group devices);

  void set_length(int64_t length) { length_ = length; }  // of this step's sequences
  // Begins an action's transfers. What it sends comes from `results`, where a missing gradient
  // stands for zeros.
  void pass(const Action& action, const ValueMap& results);
  // Waits for all that was addressed to a forward or backward action, and puts it together.
  ValueMap collect(const Action& action);
  // Waits for the sends that have begun, which frees their tensors.
  void finish_sends();

 private:
  struct Arrival {
    ValueId value;
    Range positions;
    at::Tensor tensor;
    std::shared_ptr<Work> pending;  // null if it came from this device
  };
  using Address = std::tuple<int, int64_t, bool>;  // stage, micro-batch, and whether a gradient

  const Graph& graph_;
  const ParameterStore& store_;
  Communicator& group_;
  Group devices_;
  int64_t length_ = 0;
  std::map<Address, std::vector<Arrival>> arrivals_;
  std::vector<std::pair<std::shared_ptr<Work>, std::vector<Transfer>>> sends_;
};

}  // namespace abreast::engine
