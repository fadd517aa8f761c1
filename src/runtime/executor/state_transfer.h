#pragma once

// Weights and optimizer state on their way between the workers' devices and a file.

#include <functional>
#include <span>

#include "core/job/heartbeat.h"
#include "runtime/comm/communicator.h"
#include "runtime/executor/parameter_store.h"

namespace abreast::engine {

// Calls fill(floats in host memory), and leaves them in `tensor`, wherever that is.
void fill_from_host(const at::Tensor& tensor, const std::function<void(std::span<float>)>& fill);

// Brings state to the first member of a group a little at a time, so that it need hold none of it.
// All members make the same calls.
class StateGatherer {
 public:
  using Runs = std::function<std::vector<StateRun>(ParameterId)>;
  // Gets elements of a parameter, or of a part of it if it was split.
  using Take = std::function<void(ParameterId part, Range elements, std::span<const float>)>;

  // `devices` are the members of `group`.
  StateGatherer(const Graph& graph, const ParameterStore& store, Communicator& group, Group devices,
                Heartbeat& heartbeat);

  bool is_receiver() const { return group_.rank() == 0; }
  void gather(ParameterId whole, const Runs& runs_of, const Take& take);

 private:
  at::Tensor collect(const StateRun& run, int64_t offset, int64_t count);

  const Graph& graph_;
  const ParameterStore& store_;
  Communicator& group_;
  Group devices_;
  Heartbeat& heartbeat_;
};

}  // namespace abreast::engine
