#include "runtime/executor/executor.h"

#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "runtime/sharding/pool.h"

namespace abreast::engine {
namespace {

// The groups are made all at once and in the communication plan's order, so that no two workers
// wait in different groups.
std::map<Group, Communicator*> connect_all(const CommPlan& comm_plan, int id,
                                           const Connect& connect) {
  std::map<Group, Communicator*> groups;
  for (const Group& group : comm_plan.groups) {
    if (std::ranges::binary_search(group, id)) groups[group] = &connect(group);
  }
  return groups;
}

// The transports sum neither float16 nor complex numbers as they are.
Work start_summing(Communicator& group, const at::Tensor& flat, bool in_bfloat16 = false) {
  const at::Tensor values = flat.view(c10::toRealValueType(flat.scalar_type()));
  if (!in_bfloat16 && values.dtype() != at::kHalf) return group.all_reduce(values);
  const at::Tensor sent = values.to(in_bfloat16 ? at::kBFloat16 : at::kFloat);
  return Work([values, sent, sum = group.all_reduce(sent)]() mutable {
    sum.wait();
    values.copy_(sent);
  });
}

}  // namespace

Executor::Executor(const Graph& graph, const Plan& plan, const CommPlan& comm_plan,
                   const ParameterStore& store, const Connect& connect, Heartbeat& heartbeat)
    : graph_(graph),
      plan_(plan),
      comm_plan_(comm_plan),
      store_(store),
      heartbeat_(heartbeat),
      groups_(connect_all(comm_plan, store.id(), connect)),
      needs_gradient_(graph.values_needing_gradients()),
      has_user_code_(
          graph.loss.is_user_code ||
          std::ranges::any_of(graph.nodes,
                              [](const Node& node) { return node.operation->has_open_shapes(); })),
      transport_(graph, store, *groups_.at(plan.devices()), plan.devices()) {
  for (const Stage& stage : plan.stages) {
    const auto replicas = groups_.find(stage.devices());
    Communicator* const group =
        stage.replicas.size() > 1 && replicas != groups_.end() ? replicas->second : nullptr;
    stages_.push_back({graph, comm_plan, store, needs_gradient_, stage.nodes, stage.recompute,
                       plan.batch_norm == BatchNorm::global ? group : nullptr, heartbeat, group});
    for (const Node& node : std::span(graph.nodes).subspan(stage.nodes.begin, stage.nodes.size())) {
      for (const ParameterId id : node.parameters) {
        if (graph.parameters[id].is_carried) carried_[id] = static_cast<int>(stages_.size()) - 1;
      }
    }
  }
  if (is_layerwise(graph, plan)) layerwise_.emplace(plan, stages_, transport_);
  if (plan.stealing.rows > 0 && peers().claims() != nullptr)
    stealing_.emplace(plan, stages_.front(), *peers().claims());
}

void Executor::allow_capture(std::function<void(const std::string&)> warn) {
  if (plan_.micro_batches() == 1 && CapturedStep::suits(stages_.front()))
    capturer_.emplace(stages_.front(), std::move(warn));
}

bool Executor::goes_layerwise(int64_t batch_size, bool training) const {
  return layerwise_ && (training || graph_.mixes_samples()) && batch_size > plan_.micro_batch_size;
}

const std::vector<Action>& Executor::schedule(int64_t batch_size, bool training) {
  if (scheduled_for_ != plan_.stages) {
    schedules_.clear();
    scheduled_for_ = plan_.stages;
  }
  const auto [entry, is_new] = schedules_.try_emplace({batch_size, training});
  if (is_new)
    entry->second = make_schedule(graph_, plan_, comm_plan_, store_.id(), batch_size, training);
  return entry->second;
}

bool Executor::is_last_stage(const Action& action) const {
  return action.stage + 1 == std::ssize(stages_);
}

std::optional<SliceRequest> Executor::slice_of(const Action& action) const {
  const SliceRequest slice{action.positions, comm_plan_.reads_inputs[action.stage],
                           is_last_stage(action)};
  if (action.kind != Action::Kind::forward || slice.positions.empty()) return std::nullopt;
  return slice.inputs || slice.labels ? std::optional(slice) : std::nullopt;
}

// A loss that is divided by a count of its labels then needs nothing from the other micro-batches.
std::optional<SliceRequest> Executor::whole_labels(int64_t batch_size) const {
  const Group last = plan_.stages.back().devices();
  const bool has_micro_batches = batch_size > plan_.micro_batch_size;
  const bool are_needed =
      graph_.loss.takes_plain_tensors ? has_micro_batches || last.size() > 1 : has_micro_batches;
  if (!graph_.loss.takes_all_labels || !are_needed ||
      !std::ranges::binary_search(last, store_.id()))
    return std::nullopt;
  return SliceRequest{.positions = {0, batch_size}, .labels = true};
}

std::shared_ptr<const Sharing> Executor::sharing_of(const Action& action) const {
  if (!has_user_code_) return nullptr;
  Communicator* const replicas = stages_[action.stage].replicas;
  const auto mesh = std::make_shared<sharding::Mesh>();
  mesh->device = store_.options().device();
  if (step_.batch_size <= plan_.micro_batch_size) mesh->group = replicas;
  return share_micro_batch(plan_, plan_.stages[action.stage], step_.batch_size, action.micro_batch,
                           replicas, mesh);
}

Executor::Part Executor::part_of(const Action& action, Tensors outputs) const {
  return {action.positions, std::move(outputs), sharing_of(action),
          plan_.micro_batch(action.micro_batch, step_.batch_size).end == step_.batch_size};
}

std::vector<SliceRequest> Executor::slices(int64_t batch_size, bool training) {
  std::vector<SliceRequest> slices;
  if (stealing() != nullptr && training) {
    if (const Range reach = stealing_->reach(batch_size); !reach.empty())
      slices.push_back({reach, true, true});
    return slices;
  }
  if (const std::optional<SliceRequest> labels = whole_labels(batch_size))
    slices.push_back(*labels);
  if (goes_layerwise(batch_size, training)) {
    std::ranges::copy(layerwise_->slices(schedule(batch_size, training)),
                      std::back_inserter(slices));
    return slices;
  }
  for (const Action& action : schedule(batch_size, training)) {
    if (const std::optional<SliceRequest> slice = slice_of(action)) slices.push_back(*slice);
  }
  return slices;
}

void Executor::begin(const Step& step, Inputs inputs) {
  if (!actions_.empty()) throw internal_error("a step began before the last one had ended");
  if (!carried_.empty()) graph_.check_batch_size(step.batch_size);
  step_ = step;
  complete_gradients_.clear();
  started_buckets_.clear();
  transport_.set_length(step.length);
  inputs_ = std::move(inputs);
  actions_ = schedule(step.batch_size, step.training);
}

std::optional<Executor::Part> Executor::forward_layerwise() {
  if (!unscored_) {
    unscored_ = layerwise_->forward(step_, actions_, inputs_);
    given_ = scored_ = 0;
  }
  if (given_ < unscored_->size()) {
    const Action& action = (*unscored_)[given_++];
    if (action.positions.empty()) return part_of(action, {});
    inputs_({.positions = action.positions, .labels = true});
    return part_of(action, layerwise_->outputs(action));
  }
  if (step_.training) layerwise_->backward([&](NodeId node) { start_early_buckets(node); });
  unscored_.reset();
  actions_ = {};
  share_carried_rows();
  return std::nullopt;
}

std::optional<Executor::Part> Executor::forward_stealing() {
  if (std::exchange(actions_, {}).empty()) return std::nullopt;
  ValueMap values;
  if (const Range reach = stealing_->reach(step_.batch_size); !reach.empty()) {
    const Tensors inputs = inputs_({reach, true, true});
    for (size_t i = 0; i < inputs.size(); ++i) values[graph_.inputs[i]] = inputs[i];
  }
  values = stealing_->forward(step_, values);
  Part part{.positions = stealing_->rows_of(peers().rank()), .is_last = true};
  for (const ValueId output : graph_.outputs) {
    if (!part.positions.empty()) part.outputs.push_back(values.at(output));
  }
  return part;
}

std::optional<Executor::Part> Executor::forward() {
  if (stealing() != nullptr && step_.training) return forward_stealing();
  if (goes_layerwise(step_.batch_size, step_.training)) return forward_layerwise();
  while (!actions_.empty()) {
    const Action& action = actions_.front();
    const bool has_outputs = is_last_stage(action);
    if (action.kind == Action::Kind::backward && has_outputs) {
      throw internal_error("in training, backward() must follow each forward() that gives outputs");
    }
    actions_ = actions_.subspan(1);
    if (action.kind == Action::Kind::forward) {
      run_forward(action);
      if (!has_outputs) continue;
      Tensors outputs;
      for (const ValueId output : graph_.outputs) {
        if (!action.positions.empty()) outputs.push_back(results_.at(output));
      }
      results_.clear();
      return part_of(action, std::move(outputs));
    }
    if (action.kind == Action::Kind::backward) {
      run_backward(action, {});
    } else if (action.kind == Action::Kind::weight_gradients) {
      run_deferred(action);
    } else {
      transport_.pass(action, std::exchange(results_, {}));
    }
  }
  results_.clear();
  transport_.finish_sends();
  share_carried_rows();
  return std::nullopt;
}

// Each replica has moved only its own rows, and may have others in the next step.
void Executor::share_carried_rows() {
  for (const auto& [id, stage] : carried_) {
    if (stages_[stage].replicas == nullptr) continue;
    const at::Tensor& state = store_.value(id);
    const at::Tensor own = at::zeros_like(state);
    for (const Action& action : schedule(step_.batch_size, step_.training)) {
      if (action.kind != Action::Kind::forward || action.stage != stage) continue;
      const auto [begin, end] = action.positions;
      own.slice(0, begin, end).copy_(state.slice(0, begin, end));
    }
    stages_[stage].replicas->all_reduce(own).wait();
    state.copy_(own);
  }
}

void Executor::backward(const Tensors& output_gradients) {
  if (!unscored_ && stealing() == nullptr &&
      (actions_.empty() || actions_.front().kind != Action::Kind::backward)) {
    throw internal_error("backward() must follow a forward() in training that gave outputs");
  }
  ValueMap gradients;
  for (size_t i = 0; i < output_gradients.size(); ++i) {
    const at::Tensor& given = output_gradients[i];
    add_gradient(gradients, graph_.outputs[i],
                 step_.loss_scale == 1 || !given.defined() ? given : given.mul(step_.loss_scale));
  }
  if (stealing() != nullptr) {
    stealing_->backward(std::move(gradients));
    return;
  }
  if (unscored_) {
    layerwise_->add_gradients((*unscored_)[scored_++], gradients);
    return;
  }
  run_backward(actions_.front(), std::move(gradients));
  actions_ = actions_.subspan(1);
}

void Executor::run_forward(const Action& action) {
  results_.clear();
  ValueMap values = transport_.collect(action);
  if (const std::optional<SliceRequest> slice = slice_of(action)) {
    const Tensors inputs = inputs_(*slice);
    for (size_t i = 0; slice->inputs && i < inputs.size(); ++i)
      values[graph_.inputs[i]] = inputs[i];
  }
  Step step = step_;
  step.batch_size = plan_.micro_batch(action.micro_batch, step_.batch_size).size();
  step.positions = action.positions;
  step.sharing = sharing_of(action);
  const bool may_replay = capturer_ && step.training && !step.positions.empty();
  replay_ = may_replay ? capturer_->begin(step, values) : nullptr;
  if (replay_ != nullptr) {
    results_ = replay_->forward(step.random, values);
    return;
  }
  StageRun run(stages_[action.stage], step);
  results_ = run.forward(std::move(values));
  if (step.training) runs_.emplace(std::pair(action.stage, action.micro_batch), std::move(run));
  // The earlier sends have overlapped with this computation.
  transport_.finish_sends();
}

void Executor::run_backward(const Action& action, ValueMap gradients) {
  results_.clear();
  if (replay_ != nullptr) {
    replay_->backward(gradients);
    for (auto node = static_cast<NodeId>(graph_.nodes.size()); node-- > 0;)
      start_early_buckets(node);
    return;
  }
  gradients.merge(transport_.collect(action));
  const bool is_final =
      plan_.micro_batch(action.micro_batch, step_.batch_size).end == step_.batch_size;
  auto entry = runs_.extract({action.stage, action.micro_batch});
  StageRun& run = entry.mapped();
  const auto start_buckets = [this, is_final](NodeId node,
                                              std::optional<ParameterId> complete = {}) {
    if (is_final) start_early_buckets(node, complete);
  };
  if (plan_.defers_weight_gradients) {
    DeferredWork& deferred = deferred_[entry.key()];
    run.defer_to(deferred);
    results_ = run.backward(std::move(gradients), [&](NodeId node) {
      deferred.emplace_back([=] { start_buckets(node); });
    });
  } else if (comm_plan_.early_buckets.empty()) {
    results_ = run.backward(std::move(gradients), start_buckets);
  } else {
    results_ = run.backward(std::move(gradients), start_buckets, start_buckets);
  }
  if (capturer_) capturer_->end_eager();
  transport_.finish_sends();
}

void Executor::run_deferred(const Action& action) {
  heartbeat_.enter(Phase::compute, "the weights' gradients");
  auto entry = deferred_.extract({action.stage, action.micro_batch});
  for (std::function<void()>& work : entry.mapped()) std::exchange(work, {})();
}

// While a node is still going backward, its buckets begin as they fill, but only in their order.
void Executor::start_early_buckets(NodeId node, std::optional<ParameterId> complete) {
  if (complete) complete_gradients_.insert(*complete);
  const auto is_complete = [&](ParameterId id) { return complete_gradients_.contains(id); };
  const auto [first, last] = comm_plan_.early_buckets.equal_range(node);
  for (const auto& [same_node, bucket] : std::ranges::subrange(first, last)) {
    if (started_buckets_.contains(bucket)) continue;
    if (complete && !std::ranges::all_of(comm_plan_.buckets[bucket].parameters, is_complete))
      return;
    started_buckets_.insert(bucket);
    start_reducing(bucket);
  }
  if (!complete) complete_gradients_.clear();  // an earlier node may add to them
}

void Executor::start_reducing(int bucket) {
  const ParameterStore::Flat& flat = store_.buckets()[bucket];
  if (!flat.gradients.defined() || flat.devices.size() == 1) return;
  Communicator& group = *groups_.at(flat.devices);
  reductions_.push_back(store_.is_sharded() && !graph_.has_half_gradients
                            ? group.reduce_scatter(flat.gradients)
                            : start_summing(group, flat.gradients, graph_.has_half_gradients));
}

void Executor::reduce() {
  if (!actions_.empty()) throw internal_error("reduce() must wait until forward() gives nothing");
  for (const int bucket : comm_plan_.late_buckets) start_reducing(bucket);
  start_averaging([&](const Group& replicas) { return share_in(replicas); });
  finish_reductions();
  for (const ParameterStore::Flat& flat : store_.buckets()) {
    if (step_.loss_scale != 1 && flat.gradients.defined()) flat.gradients.div_(step_.loss_scale);
  }
}

void Executor::average_statistics(double share) {
  start_averaging([&](const Group&) { return share; });
  finish_reductions();
}

void Executor::finish_reductions() {
  for (Work& reduction : std::exchange(reductions_, {})) reduction.wait();
  if (store_.pool() != nullptr) store_.pool()->finish_reductions();
}

// The fraction of this step's batch that this worker runs in the stage that has these replicas.
double Executor::share_in(const Group& replicas) {
  const auto stage =
      std::ranges::find(plan_.stages, replicas, &Stage::devices) - plan_.stages.begin();
  int64_t samples = 0;
  for (const Action& action : schedule(step_.batch_size, true)) {
    if (action.kind == Action::Kind::forward && action.stage == stage)
      samples += action.positions.size();
  }
  return static_cast<double>(samples) / static_cast<double>(step_.batch_size);
}

// Each replica has moved the running statistics by its own samples. Their mean, weighted by the
// number of those, keeps the replicas the same model.
void Executor::start_averaging(const std::function<double(const Group&)>& share) {
  if (plan_.batch_norm == BatchNorm::global) return;
  for (const ParameterStore::Flat& flat : store_.statistics()) {
    if (!flat.values.defined() || flat.devices.size() == 1) continue;
    flat.values.mul_(share(flat.devices));
    reductions_.push_back(start_summing(*groups_.at(flat.devices), flat.values));
  }
}

void Executor::gather_shards() {
  if (!store_.is_sharded()) return;
  std::vector<Work> gathers;
  for (const ParameterStore::Flat& flat : store_.buckets()) {
    if (!flat.values.defined() || flat.devices.size() == 1) continue;
    const Range mine = store_.updated_by(flat, store_.id());
    gathers.push_back(groups_.at(flat.devices)
                          ->all_gather(flat.values.slice(0, mine.begin, mine.end), flat.values));
  }
  for (Work& gather : gathers) gather.wait();
}

}  // namespace abreast::engine
