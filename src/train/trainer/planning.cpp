#include "train/trainer/planning.h"

#include <algorithm>
#include <cmath>

#include <set>
#include "base/text.h"
#include "core/plan/describe.h"
#include "core/plan/explanation.h"
#include "core/plan/profile_file.h"
#include "runtime/device/cuda.h"
#include "runtime/device/stopwatch.h"
#include "runtime/profiler/profiler.h"
#include "train/layers/rewrite.h"
#include "train/layers/rnn_stack.h"
#include "train/modules/trial.h"
#include "train/trainer/plan_report.h"
#include "train/trainer/replica_planning.h"

namespace abreast::engine {
namespace {

// The worker that tells the supervisor: the plan's leader, unless its devices are not here.
int announcer_of(const Job& job, const Plan& plan) {
  return job.devices.profile ? 0 : plan.devices().front();
}

PlanRequest plan_request(const Job& job, const ModelSpec& model, const Objective* objective) {
  PlanRequest request{.batch_size = job.batch_size(),
                      .training = model.optimizer.has_value(),
                      .batch_norm = job.devices.batch_norm.value_or(BatchNorm::global),
                      .micro_batch_size = job.micro_batch_size(),
                      .shares = job.devices.shares};
  // Over shared memory the cores themselves do the reducing, so there is nothing to hide, and each
  // early bucket would be one more place to wait for the slowest worker.
  request.overlap =
      job.attempt.transport != Transport::shared_memory || job.attempt.topology.spans_hosts();
  if (request.training) {
    request.can_steal =
        !request.overlap && !job.has_user_code && !model.architecture.graph.loss.is_user_code;
    request.optimizer_slots = model.optimizer->state_copies();
    request.can_shard =
        !model.optimizer->user && !model.optimizer->run_gradient_hooks &&
        !model.optimizer->takes_whole_parameters() &&
        std::ranges::all_of(model.architecture.graph.parameters, [](const Parameter& parameter) {
          return parameter.element == Element();
        });
  }
  for (const at::Tensor& labels : objective != nullptr ? objective->example_labels() : Tensors())
    request.label_bytes += static_cast<int64_t>(labels.nbytes()) / labels.size(0);
  return request;
}

// The job may have frozen some weights or set a precision, and the objective may have left out some
// outputs.
Graph traced_graph(const ModelSpec& model) {
  const std::vector<ModelOutput>& outputs = model.architecture.outputs;
  Graph traced = model.hooks.trace();
  const Graph& whole = model.architecture.graph;
  std::tie(traced.parameters, traced.loss, traced.has_half_gradients) =
      std::tie(whole.parameters, whole.loss, whole.has_half_gradients);
  for (Node& node : traced.nodes) node.precision = whole.nodes.front().precision;
  const std::vector<ValueId> all = std::exchange(traced.outputs, {});
  for (const ValueId value : whole.outputs) {
    const auto is_it = [&](const ModelOutput& output) { return output.masked.value == value; };
    traced.outputs.push_back(all.at(std::ranges::find_if(outputs, is_it) - outputs.begin()));
  }
  return traced;
}

void add_loss(Workload& workload, const Objective& objective, c10::Device device) {
  workload.prepare_loss = [&objective, device](const Step& step) {
    const Targets targets = objective.made_up_targets(step.batch_size, step.batch_size, device);
    return [&objective, step, targets](const Tensors& outputs) {
      objective.score(step, outputs, targets);
    };
  };
}

// A user's optimizer can update only the model's own weights, and some rules only whole parameters,
// so the cheapest rule is timed for those.
void add_update(Workload& workload, const OptimizerSpec& spec) {
  workload.prepare_update = [timed = spec.user || spec.takes_whole_parameters()
                                         ? read_optimizer(Settings::parse(R"("sgd")", "optimizer"))
                                         : spec](const ParameterStore& store) {
    return [optimizer = std::make_shared<Optimizer>(timed, store)] { optimizer->step(); };
  };
}

class PlanBuilder {
 public:
  PlanBuilder(const Job& job, const ModelSpec& model, const Objective* objective, Worker& worker)
      : job_(job),
        config_(job.devices),
        model_(model),
        graph_(model.architecture.graph),
        objective_(objective),
        worker_(worker),
        hardware_(find_hardware(job, worker)),
        request_(plan_request(job, model, objective)) {
    if (worker.device.is_cpu()) worker.idle_bytes = worker.memory.used_bytes();
    worker.memory.reset_peak();
  }

  PlanResult replicate() {
    enforce(hardware_.memory_bytes[worker_.id]);
    check_one_for_each("--shares", request_.shares.size(), worker_.count);
    const ReplicaPlan replicas = plan_replicas(job_, model_, request_, hardware_, worker_);
    worker_.planned_bytes.reset();
    PlanResult result =
        conclude(tried_if(may_cut_batches(replicas.plan), replicas.graph), {}, replicas.plan,
                 bare_profile(hardware_),
                 replicas.is_last_resort ? std::vector<int64_t>() : replicas.planned_bytes, "");
    PlanReport& report = result.report;
    for (DeviceRecord& record : report.devices)
      record.predicted_memory_bytes = with_buffers(replicas.planned_bytes[record.id]);
    report.layout.fits_one_device = !replicas.plan.pooling.shards();
    if (!replicas.cost_of_host.empty()) report.summary.push_back("  " + replicas.cost_of_host);
    return result;
  }

  PlanResult run() && {
    if (config_.profile) return from_profile_file(*config_.profile);
    enforce(hardware_.memory_bytes[worker_.id]);
    if (job_.attempt.committed) return from_committed(*job_.attempt.committed);
    place(bare_profile(hardware_));
    if (config_.plan && !request_.placement.empty())
      throw bad_input("--plan leaves nothing for a device scope to decide");
    if (config_.plan) return from_plan_file(*config_.plan);

    PlanResult result = choose_or_pool();
    if (!gains_by_tracing(result.stored)) return result;
    try {
      return choose({{.traced = true}});
    } catch (const Error& error) {
      if (error.failure() != Failure::input && error.failure() != Failure::memory) throw;
      result.report.events.push_back(
          {"warning", "", 0,
           fmt::format(
               "each step runs the whole model twice for each batch normalisation, since {}",
               error.what())});
      adopt(result.report.committed);
      return result;
    }
  }

 private:
  // A module that no measured plan fits may still fit with its parameters sharded.
  PlanResult choose_or_pool() {
    const bool can_pool = model_.hooks.measure_activations && request_.placement.empty() &&
                          request_.micro_batch_size % request_.batch_size == 0 &&
                          !graph_.has_half_gradients && !takes_whole_parameters();
    try {
      return choose(rewrites_to_try());
    } catch (const Error& error) {
      if (error.failure() != Failure::memory || !can_pool) throw;
    }
    return replicate();
  }

  bool takes_whole_parameters() const {
    return model_.optimizer && model_.optimizer->takes_whole_parameters();
  }

  // The transport's buffers, which testing the links has already touched, count on a CPU.
  int64_t with_buffers(int64_t bytes) const {
    return bytes > 0 && worker_.device.is_cpu() ? bytes + worker_.buffer_bytes() : bytes;
  }

  // A layerwise step takes time in the square of the normalisations that one node has inside.
  bool gains_by_tracing(const StoredPlan& stored) const {
    constexpr int kFewStatistics = 12;  // each of PyTorch's normalisations has three

    return model_.hooks.trace && !stored.rewrites.traced && request_.training &&
           is_layerwise(graph_, stored.plan) &&
           std::ranges::count(graph_.parameters, Parameter::Role::statistic, &Parameter::role) >
               kFewStatistics;
  }

  PlanResult choose(const std::vector<Rewrites>& attempts) {
    if (std::optional<PlanResult> pinned = without_measuring(attempts.front()))
      return std::move(*pinned);
    std::optional<Error> misfit;
    for (const Rewrites& rewrites : attempts) {
      const bool is_hopeless = state_bytes() > total_budget();
      const Graph graph = tried_if(!is_hopeless, graph_for(rewrites, misfit));
      const Profile profile = is_hopeless ? bare_profile(hardware_) : measure(graph, rewrites);
      const CostModel model(graph, profile, request_);
      const Search search = is_hopeless ? Search() : find_plan(model);
      if (search.chosen) return from_search(model, search);
      misfit = refusal(model, search);
      if (is_hopeless) break;
    }
    throw Error(misfit.value());
  }

  void enforce(int64_t limit) const {
    worker_.limit_memory(std::max<int64_t>(0, tensor_budget(limit) - kTransportBytes / 2));
  }

  // `misfit` is why a traced graph is wanted, if that is for memory.
  Graph graph_for(const Rewrites& rewrites, const std::optional<Error>& misfit = {}) const {
    if (!rewrites.traced) return rewritten(graph_, rewrites);
    if (!model_.hooks.trace)
      throw bad_input("the plan is for a traced module, and this model is none");
    worker_.heartbeat.enter(Phase::setting_up, "tracing the model");
    try {
      return rewritten(traced_graph(model_), rewrites);
    } catch (const Error& error) {
      if (!misfit || error.failure() != Failure::input) throw;
      throw Error(Failure::memory, "{}\n  {}", misfit->what(), error.what())
          .with_hint(error.hint());
    }
  }

  bool may_cut_batches(const Plan& plan) const {
    return plan.micro_batches() > 1 || model_.batches_may_grow;
  }

  // What a user's code sends matters only to the choice of a plan, and to one with micro-batches.
  Graph tried_if(bool matters, Graph graph) const {
    if (matters) try_user_code(graph, objective_, request_.training, request_.batch_norm, worker_);
    return graph;
  }

  void place(const Profile& profile) {
    std::vector<std::string> names;
    for (const ProfiledDevice& device : profile.devices) {
      if (!device.is_all_cores) names.push_back(device.name);
    }
    check_one_for_each("--shares", request_.shares.size(), names.size());
    std::vector<PlaceRule> rules = model_.placement;
    rules.insert(rules.end(), config_.placement.begin(), config_.placement.end());
    request_.placement = resolve_placement(rules, model_.architecture.layers, names);
  }

  int copies() const { return request_.training ? 2 + request_.optimizer_slots : 1; }

  double state_bytes() const {
    int64_t bytes = 0;
    for (const Parameter& parameter : graph_.parameters) {
      bytes += parameter.bytes() * (parameter.role == Parameter::Role::trainable ? copies() : 1);
    }
    return static_cast<double>(bytes);
  }

  double total_budget() const {
    double bytes = 0;
    for (const int64_t limit : hardware_.memory_bytes)
      bytes += static_cast<double>(tensor_budget(limit));
    return bytes;
  }

  // The graph that runs fastest, and then ones with ever smaller pieces to fit into memory.
  std::vector<Rewrites> rewrites_to_try() const {
    const auto [least, most] = std::ranges::minmax(hardware_.memory_bytes);
    const int64_t largest = hardware_.all_cores ? hardware_.all_cores_memory_bytes : most;
    const auto device_of = [&](const std::string& layer) {
      const auto placed = request_.placement.find(layer);
      return placed == request_.placement.end() ? -1 : placed->second;
    };
    std::vector<Rewrites> attempts;
    for (const int64_t piece : {largest * 3 / 4, least / 4, least / 16}) {
      Rewrites rewrites;
      if (worker_.count > 1 && !takes_whole_parameters() &&
          (request_.shares.empty() || !request_.placement.empty())) {
        rewrites.splits = splits_within(graph_, static_cast<double>(piece), copies());
        std::erase_if(rewrites.splits,
                      [&](const auto& split) { return device_of(split.first) >= 0; });
      }
      for (size_t id = 1; id < graph_.nodes.size(); ++id) {
        const Node& node = graph_.nodes[id];
        if (!can_fuse(graph_.nodes[id - 1], node)) continue;
        if (!attempts.empty() ||
            device_of(node.layers[0]) != device_of(graph_.nodes[id - 1].layers[0])) {
          rewrites.kept_apart.push_back(node.layers[0]);
        }
      }
      if (attempts.empty() || rewrites != attempts.back()) attempts.push_back(rewrites);
    }
    if (!model_.hooks.trace) return attempts;
    return !is_placed_apart() ? std::vector<Rewrites>{{}, {.traced = true}}
                              : std::vector<Rewrites>{{.traced = true}};
  }

  bool is_placed_apart() const {
    std::set<int> devices;
    for (const auto& [layer, device] : request_.placement) devices.insert(device);
    return devices.size() > 1 ||
           (!devices.empty() && request_.placement.size() < model_.architecture.layers.size());
  }

  // Only memory is left open then. If there seems to be plenty, the run begins at once; should it
  // run out after all, the next attempt measures.
  std::optional<PlanResult> without_measuring(const Rewrites& rewrites) {
    const bool is_plenty =
        config_.memory_limits.empty() && job_.attempt.memory_caps.empty() &&
        2 * state_bytes() < static_cast<double>(std::ranges::min(hardware_.memory_bytes));
    if (job_.task == Task::plan || !is_plenty) return std::nullopt;
    const Graph graph = graph_for(rewrites);
    const std::optional<Plan> plan = pinned_plan(graph, request_, worker_.count);
    if (!plan) return std::nullopt;
    check_plan(*plan, graph, worker_.count);
    return conclude(tried_if(may_cut_batches(*plan), graph), rewrites, *plan,
                    bare_profile(hardware_), std::vector<int64_t>(worker_.count),
                    "--place leaves it out");
  }

  void adopt(const CommittedPlan& committed) const {
    if (worker_.id < std::ssize(committed.planned_bytes)) {
      worker_.planned_bytes = committed.planned_bytes[worker_.id];
    }
    if (!committed.uses_all_cores || worker_.id != 0 || job_.task == Task::plan) return;
    use_cores(hardware_.all_cores->cores);
    enforce(hardware_.all_cores_memory_bytes);
  }

  PlanResult from_committed(const CommittedPlan& committed) const {
    adopt(committed);
    const StoredPlan& stored = committed.stored;
    return {tried_if(may_cut_batches(stored.plan), graph_for(stored.rewrites)), stored};
  }

  PlanResult from_plan_file(const TextFile& text) {
    const PlanFile file = read_plan(text.text, text.name);
    const auto& [rewrites, plan, names] = file.stored;
    request_.batch_norm = plan.batch_norm;
    const Graph graph =
        tried_if(may_cut_batches(plan) || job_.task == Task::plan, graph_for(rewrites));
    file.check(graph, text.name);
    if (takes_whole_parameters() &&
        (plan.shard_optimizer || plan.pooling.shards() || !rewrites.splits.empty()))
      throw bad_input("{} divides parameters, which {} needs whole", text.name,
                      model_.optimizer->class_name);
    if (plan.shard_optimizer && !request_.can_shard)
      throw bad_input(
          "{} shards the optimizer, which must then be given by name, for float32 parameters "
          "with no hooks",
          text.name);
    if (plan.pooling != Pooling() && (rewrites.traced || !model_.hooks.recompute))
      throw bad_input("{} pools memory, which only a PyTorch module that is not traced can",
                      text.name);
    if (job_.task != Task::plan || plan.pooling != Pooling())
      return conclude(graph, rewrites, plan, bare_profile(hardware_), {}, "--plan leaves it out");
    const Profile profile = measure(graph, rewrites);
    request_.micro_batch_size = plan.micro_batch_size;
    const CostModel model(graph, profile, request_);
    const Family family = family_of(plan, profile);
    Search search{.best = {{family, {plan, predict(model, plan)}}}};
    if (!search.best[family].prediction.fits()) throw refusal(model, search);
    search.chosen = family;
    return from_search(model, search);
  }

  PlanResult from_profile_file(const TextFile& file) {
    const Graph graph = tried_if(true, graph_for(read_profile_rewrites(file.text, file.name)));
    Profile profile = read_profile(file.text, file.name, graph);
    place(profile);
    if (const std::vector<int64_t>& limits = config_.memory_limits; !limits.empty()) {
      if (limits.size() > 1) {
        check_one_for_each(
            "--memory-limit", limits.size(),
            std::ranges::count(profile.devices, false, &ProfiledDevice::is_all_cores));
      }
      for (size_t id = 0; id < profile.devices.size(); ++id) {
        profile.devices[id].memory_bytes =
            id < limits.size() ? limits[id] : std::ranges::max(limits);
      }
    }
    // What a collective can overlap is the profile's transport's affair, not this machine's.
    request_.overlap = has_several_hosts(profile) || !profile.devices[0].name.starts_with("cpu");
    const CostModel model(graph, profile, request_);
    const Search search = find_plan(model);
    if (!search.chosen) throw refusal(model, search);
    return from_search(model, search);
  }

  // Now that every kernel has run, cuDNN and CUDA have taken what they need beside the allocator.
  void deduct_libraries(Profile& profile) {
    const std::vector<RankInfo>& ranks = job_.attempt.topology.ranks;
    const std::vector<int64_t> left = memory_left(job_, worker_);
    for (size_t id = 0; id < ranks.size(); ++id) {
      if (ranks[id].device.is_gpu())
        profile.devices[id].memory_bytes = hardware_.memory_bytes[id] = left[id];
    }
  }

  Profile measure(const Graph& graph, const Rewrites& rewrites) {
    const double start = wall_seconds(c10::kCPU);
    Workload workload{.graph = graph,
                      .batch_sizes = sizes_to_profile(request_.batch_size, worker_.count),
                      .heartbeat = worker_.heartbeat,
                      .whole_batch_size = request_.batch_size,
                      .batch_norm = request_.batch_norm};
    if (objective_ != nullptr) add_loss(workload, *objective_, worker_.device);
    if (model_.optimizer) add_update(workload, *model_.optimizer);
    Profile profile = measure_profile(workload, hardware_, worker_);
    if (job_.attempt.topology.has_gpus()) deduct_libraries(profile);
    enforce(hardware_.memory_bytes[worker_.id]);
    profile.rewrites = rewrites;
    for (ProfiledDevice& device : profile.devices) {
      const size_t id = device.is_all_cores ? 0 : &device - profile.devices.data();
      if (job_.attempt.memory_caps.contains(static_cast<int>(id))) {
        device.memory_bytes =
            std::min(device.memory_bytes, job_.attempt.memory_caps.at(static_cast<int>(id)));
      }
    }
    profile_seconds_ += wall_seconds(c10::kCPU) - start;
    return profile;
  }

  Error refusal(const CostModel& model, const Search& search) const {
    return does_not_fit(model, search, request_.training ? model_.optimizer->class_name : "");
  }

  PlanResult from_search(const CostModel& model, const Search& search) {
    const Profile& profile = model.profile();
    Candidate chosen = search.best.at(*search.chosen);
    check_plan(chosen.plan, model.graph(), static_cast<int>(profile.devices.size()));
    allow_rebalancing(model, chosen.plan);
    const bool uses_all_cores = search.chosen == Family::all_cores;
    std::vector<int64_t> bytes;
    bytes.reserve(chosen.prediction.memory_bytes.size());
    for (const double expected : chosen.prediction.memory_bytes)
      bytes.push_back(std::llround(expected));
    if (uses_all_cores) bytes.front() = bytes.back();

    PlanResult result = conclude(model.graph(), profile.rewrites, chosen.plan, profile, bytes, "");
    PlanReport& report = result.report;
    report.predicted_samples_per_second =
        static_cast<double>(request_.batch_size) / chosen.prediction.step_seconds;
    for (DeviceRecord& record : report.devices)
      record.predicted_memory_bytes = with_buffers(bytes[record.id]);
    if (worker_.id == announcer_of(job_, result.stored.plan))
      add_explanation(report, model, search);
    return result;
  }

  PlanResult conclude(const Graph& graph, const Rewrites& rewrites, const Plan& plan,
                      const Profile& profile, const std::vector<int64_t>& planned_bytes,
                      const std::string& why_idle) {
    PlanResult result{graph, store_plan(plan, rewrites, profile)};
    const auto& [same_rewrites, runnable, names] = result.stored;
    const bool uses_all_cores = profile.devices[plan.devices().front()].is_all_cores;
    PlanReport& report = result.report;
    report.summary = describe_plan(graph, runnable, names);
    report.plan_json = plan_text(result.stored, graph);
    report.profile_seconds = profile_seconds_;
    report.layout = {std::ssize(plan.stages),
                     config_.plan || !config_.shares.empty() || !request_.placement.empty()};
    report.committed = {
        result.stored, uses_all_cores, planned_bytes,
        request_.training && plan.batch_norm == BatchNorm::local && has_statistics(graph)};
    adopt(report.committed);
    add_devices(report, profile, why_idle);
    if (request_.training && is_layerwise(graph, plan))
      report.events.push_back({"advice", "", 0, describe_layerwise(graph, plan)});
    return result;
  }

  const Job& job_;
  const DeviceConfig& config_;
  const ModelSpec& model_;
  const Graph& graph_;  // before any rewrite
  const Objective* objective_;
  Worker& worker_;
  Hardware hardware_;
  PlanRequest request_;
  double profile_seconds_ = 0;
};

}  // namespace

PlanResult choose_plan(const Job& job, const ModelSpec& model, const Objective* objective,
                       Worker& worker) {
  if (worker.device.is_cuda() &&
      std::ranges::count(model.architecture.graph.nodes, Precision::bf16, &Node::precision) > 0) {
    require_bfloat16(worker.device, job.attempt.topology.names()[worker.id]);
  }
  return PlanBuilder(job, model, objective, worker).run();
}

PlanResult data_parallel_plan(const Job& job, const ModelSpec& model, const Objective* objective,
                              Worker& worker) {
  return PlanBuilder(job, model, objective, worker).replicate();
}

bool announce_plan(const Job& job, const PlanResult& result, Worker& worker) {
  worker.leader = announcer_of(job, result.stored.plan);
  if (!job.attempt.committed) worker.announce(result.report);
  worker.gather(worker.everyone(), {0});  // so that the plan is told before anything can fail
  worker.active = result.stored.plan.devices();
  return job.task != Task::plan && std::ranges::binary_search(worker.active, worker.id);
}

}  // namespace abreast::engine
