#pragma once

#include <functional>
#include <vector>

#include "core/graph/graph.h"
#include "core/job/heartbeat.h"
#include "core/plan/comm_plan.h"
#include "runtime/executor/operation.h"
#include "runtime/executor/parameter_store.h"

namespace abreast::engine {

// By value id.
using ValueMap = std::map<ValueId, at::Tensor>;

// What is the same for every micro-batch of a stage.
struct StageContext {
  const Graph& graph;
  const CommPlan& comm_plan;
  const ParameterStore& store;
  const std::vector<bool>& needs_gradient;
  Range nodes;
  bool recompute = false;
  Communicator* batch_group = nullptr;
  Heartbeat& heartbeat;
  Communicator* replicas = nullptr;  // null if the stage has only this one
};

// One micro-batch's way through one stage, node by node. With no samples, it only makes the calls
// that its replicas' collectives need.
class StageRun {
 public:
  StageRun(const StageContext& context, const Step& step);

  // Takes the values that come from outside, and returns those that are needed after it.
  ValueMap forward(ValueMap values);
  // Takes the gradients of those, and returns the gradients of what came from outside.
  // `after_node` is called for every node, last first, and `after_gradient` for some of a node's
  // parameters before that.
  ValueMap backward(ValueMap gradients, const std::function<void(NodeId)>& after_node,
                    const std::function<void(NodeId, ParameterId)>& after_gradient = {});
  // The backward pass will leave its weights' gradients there, as far as its nodes can.
  void defer_to(DeferredWork& deferred);

 private:
  bool learns(NodeId id) const;
  ValueMap run_forward(ValueMap values, bool saving);
  void run_backward(NodeId id, ValueMap& gradients);
  Call& call_of(int64_t id) { return calls_[id - context_.nodes.begin]; }
  Tensors inputs_of(const Node& node, const ValueMap& values) const;
  Tensors gradients_of(const Node& node, const ValueMap& gradients) const;
  void gather_together(Range nodes, const ValueMap& values);
  void sum_together(Range nodes, const ValueMap& gradients);
  Shape batched_shape(ValueId value) const;
  void check_outputs(const Node& node, const Tensors& outputs) const;

  const StageContext& context_;
  Step step_;
  std::vector<Call> calls_;
  std::vector<Range> side_by_side_;      // runs of nodes that share one collective in each pass
  std::optional<ValueMap> kept_inputs_;  // to recompute from
};

// It never adds in place, because one tensor may be the gradient of several values.
void add_gradient(ValueMap& gradients, ValueId value, const at::Tensor& gradient);

}  // namespace abreast::engine
