#include "runtime/executor/stage_run.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "base/error.h"
#include "runtime/comm/moments.h"
#include "runtime/executor/precision.h"
#include "runtime/sharding/work_meter.h"

namespace abreast::engine {
namespace {

// The report of divided work is about users' code alone.
std::optional<sharding::DividedWork> unmetered(const Node& node) {
  if (node.operation->has_open_shapes()) return std::nullopt;
  return std::optional<sharding::DividedWork>(std::in_place, 0.0);
}

// What leaves a stage is of the type that the graph declares.
ValueMap widened(const Graph& graph, ValueMap values) {
  for (auto& [value, tensor] : values) tensor = abreast::engine::widened(graph, value, tensor);
  return values;
}

// Several calls' messages as one.
class JointMessage {
 public:
  void add(Call& call, const at::Tensor& message) {
    if (!message.defined()) return;
    calls_.push_back(&call);
    parts_.push_back(message.view(-1));
  }

  // The collective's result must have the message's elements along its last axis.
  void exchange(const std::function<at::Tensor(const at::Tensor&)>& collective) const {
    if (parts_.empty()) return;
    const at::Tensor result = collective(at::cat(parts_));
    int64_t start = 0;
    for (size_t i = 0; i < parts_.size(); start += parts_[i++].numel())
      calls_[i]->exchanged = result.narrow(-1, start, parts_[i].numel());
  }

 private:
  std::vector<Call*> calls_;
  Tensors parts_;
};

}  // namespace

void add_gradient(ValueMap& gradients, ValueId value, const at::Tensor& gradient) {
  if (!gradient.defined()) return;
  at::Tensor& sum = gradients[value];
  sum = sum.defined() ? sum.add(gradient) : gradient;
}

StageRun::StageRun(const StageContext& context, const Step& step) : context_(context), step_(step) {
  calls_.reserve(context.nodes.size());
  for (int64_t id = context.nodes.begin; id < context.nodes.end; ++id) {
    Call& call = calls_.emplace_back(Call{.step = step,
                                          .batch_group = context.batch_group,
                                          .device = context.store.options().device()});
    for (const ParameterId parameter : context.graph.nodes[id].parameters) {
      call.parameters.push_back(context.store.value(parameter));
      call.gradients.push_back(context.store.gradient(parameter));
    }
    for (const ValueId input : context.graph.nodes[id].inputs) {
      call.wants_gradient.push_back(context.needs_gradient[input]);
    }
  }
  for (Range run{0, context.nodes.begin};
       context.batch_group != nullptr && run.end < context.nodes.end;) {
    run = {run.end, context.graph.side_by_side(run.end, context.nodes.end)};
    if (run.size() > 1) side_by_side_.push_back(run);
  }
}

void StageRun::defer_to(DeferredWork& deferred) {
  for (Call& call : calls_) call.deferred = &deferred;
}

bool StageRun::learns(NodeId id) const {
  return step_.training && context_.graph.has_gradient(id, context_.needs_gradient);
}

ValueMap StageRun::forward(ValueMap values) {
  if (context_.recompute && step_.training) kept_inputs_ = values;
  return widened(context_.graph, run_forward(std::move(values), /*saving=*/!context_.recompute));
}

ValueMap StageRun::run_forward(ValueMap values, bool saving) {
  for (auto id = static_cast<NodeId>(context_.nodes.begin); id < context_.nodes.end; ++id) {
    const Node& node = context_.graph.nodes[id];
    context_.heartbeat.enter(Phase::compute, node.name);
    if (const auto run = std::ranges::find(side_by_side_, id, &Range::begin);
        run != side_by_side_.end())
      gather_together(*run, values);
    Call& call = call_of(id);
    const auto not_counted = unmetered(node);
    call.backward_follows = saving && learns(id);
    if (step_.positions.empty()) {
      run_forward_without_samples(node, call);
      continue;
    }
    Tensors inputs = inputs_of(node, values);
    for (const ValueId input : context_.comm_plan.last_uses[id]) values.erase(input);
    const Tensors outputs =
        abreast::engine::run_forward(context_.graph, node, call, std::move(inputs));
    check_outputs(node, outputs);
    for (size_t i = 0; i < outputs.size(); ++i) values[node.outputs[i]] = outputs[i];
  }
  return values;
}

ValueMap StageRun::backward(ValueMap gradients, const std::function<void(NodeId)>& after_node,
                            const std::function<void(NodeId, ParameterId)>& after_gradient) {
  if (kept_inputs_) run_forward(*std::exchange(kept_inputs_, {}), /*saving=*/true);
  for (auto id = static_cast<NodeId>(context_.nodes.end); id-- > context_.nodes.begin;) {
    if (after_gradient) {
      calls_.back().after_gradient = [&, id](size_t place) {
        after_gradient(id, context_.graph.nodes[id].parameters[place]);
      };
    }
    if (const auto run = std::ranges::find(side_by_side_, id + 1, &Range::end);
        run != side_by_side_.end())
      sum_together(*run, gradients);
    if (learns(id)) run_backward(id, gradients);
    calls_.pop_back();
    after_node(id);
  }
  return widened(context_.graph, std::move(gradients));
}

void StageRun::run_backward(NodeId id, ValueMap& gradients) {
  const Node& node = context_.graph.nodes[id];
  context_.heartbeat.enter(Phase::compute, node.name);
  Call& call = calls_.back();
  const auto not_counted = unmetered(node);
  if (step_.positions.empty()) {
    node.operation->backward_without_samples(call);
    return;
  }
  Tensors arriving = gradients_of(node, gradients);
  for (const ValueId output : node.outputs) gradients.erase(output);
  const Tensors leaving =
      abreast::engine::run_backward(context_.graph, node, call, std::move(arriving));
  for (size_t i = 0; i < leaving.size(); ++i) {
    if (call.wants_gradient[i]) add_gradient(gradients, node.inputs[i], leaving[i]);
  }
}

Tensors StageRun::inputs_of(const Node& node, const ValueMap& values) const {
  if (step_.positions.empty()) return {};
  Tensors inputs;
  for (const ValueId input : node.inputs) inputs.push_back(values.at(input));
  return inputs;
}

Tensors StageRun::gradients_of(const Node& node, const ValueMap& gradients) const {
  if (step_.positions.empty()) return {};
  Tensors arriving;
  for (const ValueId output : node.outputs)
    arriving.push_back(gradients.contains(output) ? gradients.at(output) : at::Tensor());
  // A user's node further on may have left this one's result unused. A replica with no samples
  // cannot tell, and waits in this node's collectives. Only a node itself knows an open shape.
  if (!node.operation->has_open_shapes() && std::ranges::none_of(arriving, &at::Tensor::defined)) {
    arriving.front() = at::zeros(batched_shape(node.outputs.front()), context_.store.options());
  }
  return arriving;
}

void StageRun::gather_together(Range nodes, const ValueMap& values) {
  JointMessage joint;
  for (int64_t id = nodes.begin; id < nodes.end; ++id) {
    const Node& node = context_.graph.nodes[id];
    joint.add(call_of(id),
              forward_message(context_.graph, node, call_of(id), inputs_of(node, values)));
  }
  joint.exchange([&](const at::Tensor& mine) { return gather_rows(context_.batch_group, mine); });
}

void StageRun::sum_together(Range nodes, const ValueMap& gradients) {
  JointMessage joint;
  for (auto id = static_cast<NodeId>(nodes.begin); id < nodes.end; ++id) {
    const Node& node = context_.graph.nodes[id];
    if (learns(id))
      joint.add(call_of(id),
                node.operation->backward_message(call_of(id), gradients_of(node, gradients)));
  }
  joint.exchange([&](const at::Tensor& mine) {
    context_.batch_group->all_reduce(mine).wait();
    return mine;
  });
}

Shape StageRun::batched_shape(ValueId value) const {
  return batched(step_.positions.size(), context_.graph.shape_at(value, step_.length));
}

void StageRun::check_outputs(const Node& node, const Tensors& outputs) const {
  if (outputs.size() != node.outputs.size()) {
    throw internal_error("'{}' returned {} tensors, but declared {}", node.name, outputs.size(),
                         node.outputs.size());
  }
  for (size_t i = 0; i < outputs.size() && !node.operation->has_open_shapes(); ++i) {
    const Shape declared = batched_shape(node.outputs[i]);
    if (outputs[i].sizes() == at::IntArrayRef(declared)) continue;
    throw internal_error("'{}' returned the shape {}, but declared {}", node.name,
                         format_shape(outputs[i].sizes().vec()), format_shape(declared));
  }
}

}  // namespace abreast::engine
