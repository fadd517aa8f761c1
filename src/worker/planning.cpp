#include "worker/planning.h"

#include <algorithm>
#include <cmath>

#include <set>
#include "base/text.h"
#include "model/layers/rnn_stack.h"
#include "model/rewrite.h"
#include "plan/describe.h"
#include "plan/explanation.h"
#include "plan/network.h"
#include "plan/profile_file.h"
#include "worker/cuda.h"
#include "worker/profiler.h"
#include "worker/stopwatch.h"

namespace abreast {
namespace {

// What each worker's device has free, by worker. All call it.
std::vector<int64_t> gather_free_bytes(const Job& job, Worker& worker) {
  // A plan may add the groups of its own devices and of a stage. Among two there are no others.
  const int64_t more_groups = worker.count > 2 ? 2 : 0;
  if (!worker.device.is_cpu()) {
    worker.memory.release_cache();
    worker.idle_bytes = worker.memory.used_bytes();
  }
  if (job.roster.has_gpus()) worker.gather(worker.everyone(), {0});  // some may share a card
  const int64_t own = worker.memory.available_bytes() - more_groups * worker.communicator_bytes;
  std::vector<int64_t> free;
  for (const auto& row : worker.gather(worker.everyone(), {static_cast<double>(own)}))
    free.push_back(std::max<int64_t>(0, static_cast<int64_t>(row[0])));
  return free;
}

// By default a worker may take what its device has free, or its part of that. A GPU cannot swap, so
// there no limit gives it more.
std::vector<int64_t> memory_of(const std::vector<Post>& posts, const std::vector<int64_t>& free) {
  std::vector<int64_t> bytes;
  for (const Post& post : posts) {
    const auto shares_memory = [&](const Post& other) {
      return other.host == post.host && other.device.gpu == post.device.gpu &&
             (!post.device.is_gpu() || other.task == post.task);
    };
    const auto first = std::ranges::find_if(posts, shares_memory) - posts.begin();
    const int64_t part = free[first] / std::ranges::count_if(posts, shares_memory);
    const int64_t limit = post.memory_limit > 0 ? post.memory_limit : part;
    bytes.push_back(post.device.is_gpu() ? std::min(limit, free[first]) : limit);
  }
  return bytes;
}

Hardware find_hardware(const Job& job, Worker& worker) {
  const Planning& planning = job.planning;
  Hardware hardware{.all_cores = planning.all_cores};
  for (const Post& post : job.roster.posts) {
    hardware.devices.push_back(post.device);
    hardware.hosts.push_back(job.roster.hosts[post.host].name);
  }
  if (planning.profile) return hardware;
  const std::vector<int64_t> free = gather_free_bytes(job, worker);
  hardware.memory_bytes = memory_of(job.roster.posts, free);
  hardware.all_cores_memory_bytes =
      planning.memory_limits.empty() ? free[0] : std::ranges::max(planning.memory_limits);
  return hardware;
}

// The worker that tells the supervisor: the plan's lead, unless its devices are not here.
int teller_of(const Job& job, const Plan& plan) {
  return job.planning.profile ? 0 : plan.devices().front();
}

std::vector<LinkRecord> link_records(const Profile& profile, int devices) {
  constexpr int kMostDevices = 128;
  const Network network(profile);
  std::vector<LinkRecord> links;
  for (int to = 1; to < std::min(devices, kMostDevices); ++to) {
    for (int from = 0; from < to; ++from)
      links.push_back({from, to, network.link(from, to).latency_seconds,
                       network.link(from, to).bytes_per_second});
  }
  return links;
}

class Decider {
 public:
  Decider(const Job& job, const Subject& subject, Worker& worker)
      : job_(job),
        planning_(job.planning),
        subject_(subject),
        worker_(worker),
        hardware_(find_hardware(job, worker)),
        request_(planning_.request) {
    request_.training = subject.optimizer != nullptr;
    if (request_.training) {
      request_.optimizer_slots = subject.optimizer->state_copies();
      request_.can_shard = !subject.optimizer->own && !subject.optimizer->run_gradient_hooks;
    }
    for (const at::Tensor& labels :
         subject.objective != nullptr ? subject.objective->example_labels() : Tensors()) {
      request_.label_bytes += static_cast<int64_t>(labels.nbytes()) / labels.size(0);
    }
    if (worker.device.is_cpu()) worker.idle_bytes = worker.memory.used_bytes();
    worker.memory.reset_peak();
  }

  Decision replicate() && {
    const auto least = static_cast<double>(tensor_budget(std::ranges::min(hardware_.memory_bytes)));
    if (state_bytes() > least) {
      throw Error(Failure::memory,
                  "each device would hold all {} of weights, gradients and optimizer state, and "
                  "one has room for {}",
                  format_bytes(std::llround(state_bytes())), format_bytes(std::llround(least)));
    }
    enforce(hardware_.memory_bytes[worker_.id]);
    // Once memory has run out, the shares stay as they begin.
    const bool is_free = request_.shares.empty() && planning_.memory_caps.empty() &&
                         request_.batch_size >= worker_.count && worker_.count > 1;
    if (request_.shares.empty()) request_.shares.assign(worker_.count, 1);
    Stage stage{.nodes = {0, std::ssize(subject_.graph.nodes)}};
    for (const int64_t share : apportion(request_.batch_size, request_.shares)) {
      stage.replicas.push_back(
          {static_cast<int>(stage.replicas.size()), share, is_free ? request_.batch_size : 0});
    }
    const Plan plan{.batch_size = request_.batch_size,
                    .micro_batch_size = request_.batch_size,
                    .stages = {stage},
                    .batch_norm = request_.batch_norm};
    return conclude(subject_.graph, {}, plan, bare_profile(hardware_),
                    std::vector<int64_t>(is_free ? worker_.count : 0), "");
  }

  Decision run() && {
    if (planning_.profile) return from_profile_file(*planning_.profile);
    enforce(hardware_.memory_bytes[worker_.id]);
    if (planning_.settled) return from_settled(*planning_.settled);
    place(bare_profile(hardware_));
    if (planning_.plan && !request_.placement.empty())
      throw bad_input("--plan leaves nothing for a device scope to decide");
    if (planning_.plan) return from_plan_file(*planning_.plan);

    Decision decision = choose(rewrites_to_try());
    if (!gains_by_tracing(decision.stored)) return decision;
    try {
      return choose({{.traced = true}});
    } catch (const Error& error) {
      if (error.failure() != Failure::input && error.failure() != Failure::memory) throw;
      decision.message.events.push_back(
          {"warning", "", 0,
           fmt::format(
               "each step runs the whole model twice for each batch normalisation, since {}",
               error.what())});
      adopt(decision.message.settled);
      return decision;
    }
  }

 private:
  // A layerwise step takes time in the square of the normalisations that one node has inside.
  bool gains_by_tracing(const StoredPlan& stored) const {
    constexpr int kFewStatistics = 12;  // each of PyTorch's normalisations has three
    const Graph& graph = subject_.graph;
    return subject_.trace && !stored.rewrites.traced && request_.training &&
           is_layerwise(graph, stored.plan) &&
           std::ranges::count(graph.parameters, Parameter::Role::statistic, &Parameter::role) >
               kFewStatistics;
  }

  Decision choose(const std::vector<Rewrites>& attempts) {
    if (std::optional<Decision> pinned = without_measuring(attempts.front()))
      return std::move(*pinned);
    std::optional<Error> misfit;
    for (const Rewrites& rewrites : attempts) {
      const Graph graph = graph_for(rewrites, misfit);
      const bool is_hopeless = state_bytes() > total_budget();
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
    if (!rewrites.traced) return rewritten(subject_.graph, rewrites);
    if (!subject_.trace) throw bad_input("the plan is for a traced module, and this model is none");
    worker_.journal.enter(Phase::setting_up, "tracing the model");
    try {
      return rewritten(subject_.trace(), rewrites);
    } catch (const Error& error) {
      if (!misfit || error.failure() != Failure::input) throw;
      throw Error(Failure::memory, "{}\n  {}", misfit->what(), error.what())
          .with_hint(error.hint());
    }
  }

  void place(const Profile& profile) {
    std::vector<std::string> names;
    for (const ProfiledDevice& device : profile.devices) {
      if (!device.is_all_cores) names.push_back(device.name);
    }
    check_one_for_each("--shares", request_.shares.size(), names.size());
    std::vector<PlaceRule> rules = subject_.placement;
    rules.insert(rules.end(), planning_.rules.begin(), planning_.rules.end());
    request_.placement = resolve_placement(rules, subject_.layers, names);
  }

  int copies() const { return request_.training ? 2 + request_.optimizer_slots : 1; }

  double state_bytes() const {
    int64_t bytes = 0;
    for (const Parameter& parameter : subject_.graph.parameters) {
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
      if (worker_.count > 1 && (request_.shares.empty() || !request_.placement.empty())) {
        rewrites.splits = splits_within(subject_.graph, static_cast<double>(piece), copies());
        std::erase_if(rewrites.splits,
                      [&](const auto& split) { return device_of(split.first) >= 0; });
      }
      for (size_t id = 1; id < subject_.graph.nodes.size(); ++id) {
        const Node& node = subject_.graph.nodes[id];
        if (!can_fuse(subject_.graph.nodes[id - 1], node)) continue;
        if (!attempts.empty() ||
            device_of(node.layers[0]) != device_of(subject_.graph.nodes[id - 1].layers[0])) {
          rewrites.kept_apart.push_back(node.layers[0]);
        }
      }
      if (attempts.empty() || rewrites != attempts.back()) attempts.push_back(rewrites);
    }
    if (!subject_.trace) return attempts;
    return !is_placed_apart() ? std::vector<Rewrites>{{}, {.traced = true}}
                              : std::vector<Rewrites>{{.traced = true}};
  }

  bool is_placed_apart() const {
    std::set<int> devices;
    for (const auto& [layer, device] : request_.placement) devices.insert(device);
    return devices.size() > 1 ||
           (!devices.empty() && request_.placement.size() < subject_.layers.size());
  }

  // Only memory is left open then. If there seems to be plenty, the run begins at once; should it
  // run out after all, the next attempt measures.
  std::optional<Decision> without_measuring(const Rewrites& rewrites) {
    const bool is_plenty =
        planning_.memory_limits.empty() && planning_.memory_caps.empty() &&
        2 * state_bytes() < static_cast<double>(std::ranges::min(hardware_.memory_bytes));
    if (job_.task == Task::plan || !is_plenty) return std::nullopt;
    const Graph graph = graph_for(rewrites);
    const std::optional<Plan> plan = pinned_plan(graph, request_, worker_.count);
    if (!plan) return std::nullopt;
    check_plan(*plan, graph, worker_.count);
    return conclude(graph, rewrites, *plan, bare_profile(hardware_),
                    std::vector<int64_t>(worker_.count), "--place leaves it out");
  }

  void adopt(const Settled& settled) const {
    if (worker_.id < std::ssize(settled.planned_bytes)) {
      worker_.planned_bytes = settled.planned_bytes[worker_.id];
    }
    if (!settled.uses_all_cores || worker_.id != 0 || job_.task == Task::plan) return;
    use_cores(hardware_.all_cores->cores);
    enforce(hardware_.all_cores_memory_bytes);
  }

  Decision from_settled(const Settled& settled) const {
    adopt(settled);
    return {graph_for(settled.stored.rewrites), settled.stored};
  }

  Decision from_plan_file(const TextFile& text) {
    const PlanFile file = read_plan(text.text, text.name);
    const auto& [rewrites, plan, names] = file.stored;
    const Graph graph = graph_for(rewrites);
    file.check(graph, text.name);
    if (plan.shard_optimizer && !request_.can_shard)
      throw bad_input(
          "{} shards the optimizer, which must then be given by name, with no hooks on "
          "the parameters",
          text.name);
    if (job_.task != Task::plan)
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

  Decision from_profile_file(const TextFile& file) {
    const Graph graph = graph_for(read_profile_rewrites(file.text, file.name));
    Profile profile = read_profile(file.text, file.name, graph);
    place(profile);
    if (const std::vector<int64_t>& limits = planning_.memory_limits; !limits.empty()) {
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
    const std::vector<Post>& posts = job_.roster.posts;
    const std::vector<int64_t> left = memory_of(posts, gather_free_bytes(job_, worker_));
    for (size_t id = 0; id < posts.size(); ++id) {
      if (posts[id].device.is_gpu())
        profile.devices[id].memory_bytes = hardware_.memory_bytes[id] = left[id];
    }
  }

  Profile measure(const Graph& graph, const Rewrites& rewrites) {
    const double start = wall_seconds(c10::kCPU);
    Profile profile =
        measure_profile({graph, subject_.objective, subject_.optimizer,
                         sizes_to_profile(request_.batch_size, worker_.count), worker_.journal},
                        hardware_, worker_);
    if (job_.roster.has_gpus()) deduct_libraries(profile);
    enforce(hardware_.memory_bytes[worker_.id]);
    profile.rewrites = rewrites;
    for (ProfiledDevice& device : profile.devices) {
      const size_t id = device.is_all_cores ? 0 : &device - profile.devices.data();
      if (planning_.memory_caps.contains(static_cast<int>(id))) {
        device.memory_bytes =
            std::min(device.memory_bytes, planning_.memory_caps.at(static_cast<int>(id)));
      }
    }
    profile_seconds_ += wall_seconds(c10::kCPU) - start;
    return profile;
  }

  Error refusal(const CostModel& model, const Search& search) const {
    return does_not_fit(model, search, request_.training ? subject_.optimizer->class_name : "");
  }

  Decision from_search(const CostModel& model, const Search& search) {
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

    Decision decision = conclude(model.graph(), profile.rewrites, chosen.plan, profile, bytes, "");
    Planned& message = decision.message;
    message.predicted_samples_per_second =
        static_cast<double>(request_.batch_size) / chosen.prediction.step_seconds;
    for (DeviceRecord& record : message.devices) {
      record.predicted_memory_bytes = bytes[record.id];
      // The transport's buffers, which measuring the links has already touched.
      if (record.predicted_memory_bytes > 0 && worker_.device.is_cpu())
        record.predicted_memory_bytes += worker_.buffer_bytes();
    }
    if (worker_.id != teller_of(job_, decision.stored.plan)) return decision;
    const Explanation explanation = explain(model, search);
    message.profile_json = profile_text(profile, model.graph());
    message.explanation_text = explanation_text(model, explanation);
    message.explanation_json = explanation_json(model, explanation);
    message.links = link_records(profile, static_cast<int>(message.devices.size()));
    message.layout.fits_one_device =
        explanation.speed_up > 0 || !search.best.contains(Family::one_device);
    if (explanation.speed_up > 0)
      message.layout.single_samples_per_second =
          message.predicted_samples_per_second / explanation.speed_up;
    for (const Explanation::Idle& idle : explanation.idle) {
      message.layout.paying_batch_size =
          std::max(message.layout.paying_batch_size, idle.paying_batch_size);
      message.events.push_back(
          {"idle", device_names(profile)[idle.device], 0, "it is idle: " + idle.text()});
    }
    for (const std::string& advice : explanation.advice)
      message.events.push_back({"advice", "", 0, advice});
    return decision;
  }

  // `why_idle` is the reason for any device that the plan leaves out; empty if another will be
  // given.
  Decision conclude(const Graph& graph, const Rewrites& rewrites, const Plan& plan,
                    const Profile& profile, const std::vector<int64_t>& planned_bytes,
                    const std::string& why_idle) {
    Decision decision{graph, store_plan(plan, rewrites, profile)};
    const auto& [same_rewrites, runnable, names] = decision.stored;
    const bool uses_all_cores = profile.devices[plan.devices().front()].is_all_cores;
    Planned& message = decision.message;
    message.summary = describe_plan(graph, runnable, names);
    message.plan_json = plan_text(decision.stored, graph);
    message.has_local_statistics =
        request_.training && plan.batch_norm == BatchNorm::local && has_statistics(graph);
    message.profile_seconds = profile_seconds_;
    message.layout = {std::ssize(plan.stages), planning_.plan ||
                                                   !planning_.request.shares.empty() ||
                                                   !request_.placement.empty()};
    message.settled = {decision.stored, uses_all_cores, planned_bytes};
    adopt(message.settled);
    const Group used = runnable.devices();
    for (int id = 0; id < std::ssize(names); ++id) {
      const ProfiledDevice& device = uses_all_cores ? profile.devices.back() : profile.devices[id];
      message.devices.push_back({.id = id,
                                 .name = device.name,
                                 .host = device.host,
                                 .memory_limit_bytes = device.memory_bytes});
      if (!why_idle.empty() && !std::ranges::binary_search(used, id)) {
        message.events.push_back({"idle", names[id], 0, "it is idle: " + why_idle});
      }
    }
    for (const Stage& stage : runnable.stages) {
      for (const Replica& replica : stage.replicas) {
        if (replica.share > 0) continue;
        message.events.push_back(
            {"idle", names[replica.device], 0,
             fmt::format("its share of {} is 0", format_count(plan.micro_batch_size, "sample"))});
      }
    }
    if (request_.training && is_layerwise(graph, plan))
      message.events.push_back({"advice", "", 0, describe_layerwise(plan)});
    return decision;
  }

  const Job& job_;
  const Planning& planning_;
  const Subject& subject_;
  Worker& worker_;
  Hardware hardware_;
  PlanRequest request_;
  double profile_seconds_ = 0;
};

}  // namespace

Decision decide(const Job& job, const Subject& subject, Worker& worker) {
  if (worker.device.is_cuda() &&
      std::ranges::count(subject.graph.nodes, Precision::bf16, &Node::precision) > 0) {
    require_bfloat16(worker.device, job.roster.names()[worker.id]);
  }
  return Decider(job, subject, worker).run();
}

Decision replicate(const Job& job, const Subject& subject, Worker& worker) {
  return Decider(job, subject, worker).replicate();
}

bool tell_plan(const Job& job, const Decision& decision, Worker& worker) {
  worker.lead = teller_of(job, decision.stored.plan);
  if (!job.planning.settled) worker.announce(decision.message);
  worker.gather(worker.everyone(), {0});  // so that the plan is told before anything can fail
  worker.team = decision.stored.plan.devices();
  return job.task != Task::plan && std::ranges::binary_search(worker.team, worker.id);
}

}  // namespace abreast
