#include "runtime/executor/layerwise.h"

namespace abreast::engine {
namespace {

using Kind = Action::Kind;

// In the order of their micro-batches.
std::vector<Action> select(std::span<const Action> schedule, Kind kind, int64_t stage) {
  std::vector<Action> found;
  std::ranges::copy_if(schedule, std::back_inserter(found), [&](const Action& action) {
    return action.kind == kind && action.stage == stage;
  });
  return found;
}

std::vector<Action> with_samples(std::vector<Action> actions) {
  std::erase_if(actions, [](const Action& action) { return action.positions.empty(); });
  return actions;
}

std::vector<Range> segments_of(const Graph& graph, Range nodes) {
  std::vector<Range> segments;
  for (int64_t id = nodes.begin; id < nodes.end; ++id) {
    if (id == nodes.begin || graph.uses_batch(id) || graph.uses_batch(id - 1))
      segments.push_back({id, id});
    ++segments.back().end;
  }
  return segments;
}

}  // namespace

LayerwiseStep::Segment::Segment(int stage, Range nodes, const StageContext& context,
                                int micro_batches)
    : stage(stage), nodes(nodes), group(context.replicas, micro_batches) {
  for (int64_t id = nodes.begin; id < nodes.end; ++id) {
    const Node& node = context.graph.nodes[id];
    std::ranges::copy_if(node.inputs, std::inserter(inputs, inputs.end()),
                         [&](ValueId input) { return !outputs.contains(input); });
    outputs.insert(node.outputs.begin(), node.outputs.end());
    for (const ParameterId parameter : node.parameters) {
      if (context.graph.parameters[parameter].role == Parameter::Role::statistic)
        statistics.push_back(context.store.value(parameter));
      if (context.graph.parameters[parameter].is_carried)
        carried.push_back(context.store.value(parameter));
      if (const at::Tensor& gradient = context.store.gradient(parameter); gradient.defined())
        gradients.push_back(gradient);
    }
  }
}

// A user's code may have kept a tensor.
LayerwiseStep::Segment::~Segment() {
  for (const auto& mesh : meshes) mesh->group = nullptr;
}

std::vector<SliceRequest> LayerwiseStep::slices(std::span<const Action> schedule) const {
  std::vector<SliceRequest> slices;
  for (int stage = 0; stage < std::ssize(stages_); ++stage) {
    if (!stages_[stage].comm_plan.reads_inputs[stage]) continue;
    for (const Action& action : with_samples(select(schedule, Kind::forward, stage)))
      slices.push_back({.positions = action.positions, .inputs = true});
  }
  for (const Action& action :
       with_samples(select(schedule, Kind::forward, std::ssize(stages_) - 1)))
    slices.push_back({.positions = action.positions, .labels = true});
  return slices;
}

std::vector<Action> LayerwiseStep::forward(const Step& step, std::span<const Action> schedule,
                                           const Inputs& inputs) {
  std::tie(step_, schedule_) = std::tie(step, schedule);
  file_.clear();
  segments_.clear();
  values_.clear();
  gradients_.clear();
  std::vector<Action> actions;
  for (int stage = 0; stage < std::ssize(stages_); ++stage) {
    const StageContext& context = stages_[stage];
    actions = select(schedule, Kind::forward, stage);
    for (const Action& action : with_samples(actions)) {
      if (!context.comm_plan.reads_inputs[stage]) break;
      const Tensors given = inputs({.positions = action.positions, .inputs = true});
      for (size_t i = 0; i < given.size(); ++i)
        store(values_, action, {{context.graph.inputs[i], given[i]}});
    }
    for (const Range nodes : segments_of(context.graph, actions.empty() ? Range() : context.nodes))
      run_forward(segments_.emplace_back(stage, nodes, context, static_cast<int>(actions.size())));
    pass(stage, Kind::pass_values);
  }
  return actions;
}

Tensors LayerwiseStep::outputs(const Action& action) const {
  Tensors outputs;
  for (const ValueId output : stages_.back().graph.outputs)
    outputs.push_back(load(values_, action, {output}).at(output));
  return outputs;
}

void LayerwiseStep::add_gradients(const Action& action, const ValueMap& gradients) {
  store(gradients_, action, gradients);
}

void LayerwiseStep::backward(const std::function<void(NodeId)>& after_node) {
  for (auto stage = static_cast<int>(stages_.size()); stage-- > 0;) {
    for (; !segments_.empty() && segments_.back().stage == stage; segments_.pop_back()) {
      Segment& segment = segments_.back();
      run_backward(segment);
      for (int64_t id = segment.nodes.end; id-- > segment.nodes.begin;)
        after_node(static_cast<NodeId>(id));
    }
    pass(stage, Kind::pass_gradients);
  }
}

// Every run moves the statistics from where they began, so the step moves them once. Of a carried
// one, each run moves only its own rows.
void LayerwiseStep::run_forward(Segment& segment) {
  const std::vector<Action> actions = select(schedule_, Kind::forward, segment.stage);
  segment.first_statistics = snapshot(segment.statistics);
  const StageContext context = context_of(segment, /*saves=*/false);
  Snapshot moved;
  Tensors carried;
  for (const at::Tensor& state : segment.carried) carried.push_back(state.clone());
  do {
    for (const Action& action : actions) {
      restore(segment.first_statistics);
      ValueMap made;
      const bool is_exact = run_once(segment, [&] {
        made = StageRun(context, step_of(segment, action))
                   .forward(load(values_, action, segment.inputs));
      });
      if (!is_exact) continue;
      std::erase_if(made, [&](const auto& entry) { return segment.inputs.contains(entry.first); });
      store(values_, action, made);
      if (action.micro_batch == 0) moved = snapshot(segment.statistics);
      const auto [begin, end] = action.positions;
      for (size_t i = 0; i < carried.size(); ++i)
        carried[i].slice(0, begin, end).copy_(segment.carried[i].slice(0, begin, end));
    }
  } while (segment.group.end_sweep());
  restore(moved);
  for (size_t i = 0; i < carried.size(); ++i) segment.carried[i].copy_(carried[i]);
}

void LayerwiseStep::run_backward(Segment& segment) {
  const StageContext context = context_of(segment, /*saves=*/true);
  bool learns = false;
  for (int64_t id = segment.nodes.begin; id < segment.nodes.end; ++id)
    learns |= context.graph.has_gradient(static_cast<NodeId>(id), context.needs_gradient);
  if (!learns) return;
  const Snapshot moved = snapshot(segment.statistics);
  const Snapshot earlier =
      snapshot(context.graph.uses_batch(segment.nodes.begin) ? segment.gradients : Tensors());
  do {
    restore(earlier);
    for (const Action& action : select(schedule_, Kind::forward, segment.stage)) {
      restore(segment.first_statistics);
      ValueMap leaving;
      const bool is_exact = run_once(segment, [&] {
        StageRun run(context, step_of(segment, action));
        run.forward(load(values_, action, segment.inputs));
        leaving = run.backward(load(gradients_, action, segment.outputs), [](NodeId) {});
      });
      if (is_exact) store(gradients_, action, leaving);
    }
  } while (segment.group.end_sweep());
  restore(moved);
}

// After a collective whose result is not known yet, a user's code goes on with made-up numbers, and
// may well object to them.
bool LayerwiseStep::run_once(Segment& segment, const std::function<void()>& run) {
  segment.group.begin_run();
  try {
    run();
  } catch (const std::exception&) {
    if (segment.group.is_exact()) throw;
  }
  return segment.group.is_exact();
}

// One micro-batch at a time, so that only one is ever on a device.
void LayerwiseStep::pass(int stage, Kind kind) {
  const bool are_values = kind == Kind::pass_values;
  Offloaded& kept = are_values ? values_ : gradients_;
  for (const Action& action : select(schedule_, kind, stage)) {
    std::set<ValueId> sent;
    std::set<int> receivers;
    for (const Piece& piece : action.sends) sent.insert(piece.value);
    for (const Piece& piece : action.receives) receivers.insert(piece.stage);
    transport_.pass(action, load(kept, action, sent));
    for (const int receiver : receivers) {
      const Action taker = select(schedule_, are_values ? Kind::forward : Kind::backward,
                                  receiver)[action.micro_batch];
      store(kept, taker, transport_.collect(taker));
    }
    transport_.finish_sends();
  }
}

StageContext LayerwiseStep::context_of(Segment& segment, bool saves) const {
  StageContext context = stages_[segment.stage];
  context.nodes = segment.nodes;
  context.recompute = !saves;
  const bool shares_statistics =
      plan_.batch_norm == BatchNorm::global && context.graph.uses_batch(segment.nodes.begin);
  context.batch_group = shares_statistics ? &segment.group : nullptr;
  return context;
}

Step LayerwiseStep::step_of(Segment& segment, const Action& action) const {
  Step step = step_;
  step.batch_size = plan_.micro_batch(action.micro_batch, step_.batch_size).size();
  step.positions = action.positions;
  const StageContext& stage = stages_[segment.stage];
  const auto& mesh = segment.meshes.emplace_back(std::make_shared<sharding::Mesh>());
  mesh->device = stage.store.options().device();
  if (stage.graph.uses_batch(segment.nodes.begin)) mesh->group = &segment.group;
  step.sharing = share_micro_batch(plan_, plan_.stages[segment.stage], step_.batch_size,
                                   action.micro_batch, stage.replicas, mesh);
  return step;
}

void LayerwiseStep::store(Offloaded& kept, const Action& action, const ValueMap& tensors) {
  for (const auto& [value, tensor] : tensors) {
    if (tensor.defined())
      kept.emplace(Key(action.stage, action.micro_batch, value), file_.write(tensor));
  }
}

ValueMap LayerwiseStep::load(const Offloaded& kept, const Action& action,
                             const std::set<ValueId>& wanted) const {
  ValueMap tensors;
  for (const ValueId value : wanted) {
    const auto [first, last] = kept.equal_range({action.stage, action.micro_batch, value});
    for (auto entry = first; entry != last; ++entry)
      add_gradient(tensors, value, file_.read(entry->second));
  }
  return tensors;
}

LayerwiseStep::Snapshot LayerwiseStep::snapshot(const Tensors& tensors) {
  Snapshot snapshot;
  for (const at::Tensor& tensor : tensors) snapshot.emplace_back(tensor, file_.write(tensor));
  return snapshot;
}

void LayerwiseStep::restore(const Snapshot& snapshot) const {
  for (const auto& [tensor, handle] : snapshot) tensor.copy_(file_.read(handle));
}

}  // namespace abreast::engine
