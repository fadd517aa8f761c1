#include "core/plan/planner.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <set>

#include "base/error.h"
#include "core/plan/placement.h"

namespace abreast::engine {
namespace {

// Effort is counted in evaluations of one replica's costs, not in time, so that plans repeat.
constexpr double kEvaluationsPerEffort = 8e6;

bool has_shared_statistics_apart(const Graph& graph, const std::vector<int64_t>& cuts) {
  const std::vector<bool> possible = possible_cuts(graph);
  return std::ranges::any_of(cuts, [&](int64_t cut) { return !possible[cut]; });
}

void check_some_share(const PlanRequest& request, const Group& group) {
  if (request.shares.empty()) return;
  if (std::ranges::any_of(group, [&](int device) { return request.shares[device] > 0; })) return;
  throw bad_input("--shares gives 0 to every device of a stage that --place asks for");
}

class Planner {
 public:
  Planner(const CostModel& model, double effort)
      : model_(model),
        request_(model.request()),
        placed_(placed_nodes(model.graph(), request_.placement)),
        effort_left_(effort * kEvaluationsPerEffort) {}

  Search run() && {
    if (request_.placement.empty()) {
      try_layouts(free_layouts(model_));
      return std::move(search_);
    }
    std::vector<std::string> hosts;
    for (const ProfiledDevice& device : model_.profile().devices) {
      if (!device.is_all_cores) hosts.push_back(device.host);
    }
    for (const bool widened : {false, true}) {
      if (!search_.chosen)
        try_layouts(placed_layouts(model_.graph(), request_.placement, hosts, widened));
    }
    return std::move(search_);
  }

 private:
  struct Option {
    const Layout* layout;
    const std::vector<const ReplicaGroup*>* groups;
    int64_t devices;
    int64_t micro_batch_size;
    bool shard_optimizer;
    std::pair<bool, double> promise;  // lower is better
  };

  void try_layouts(const std::vector<Layout>& layouts) {
    std::vector<Option> options;
    for (const Layout& layout : layouts) add_options(layout, options);
    std::ranges::stable_sort(options, {}, &Option::promise);
    // Once effort runs out, each shape of plan still gets one turn, so that it can be explained.
    std::set<std::tuple<bool, bool, bool>> shapes;
    std::set<std::pair<const Layout*, bool>> settled;
    for (const Option& option : options) {
      const auto stages = std::ssize(option.layout->groups);
      const bool is_new =
          shapes.emplace(stages > 1, option.devices > stages, option.shard_optimizer).second;
      const bool splits = option.promise.first;
      const bool could_be_preferred = !search_.chosen || (!splits && rank(chosen()).first);
      if (!is_new && option.devices > 1 && effort_left_ <= 0 && !could_be_preferred) continue;
      if (settled.contains({option.layout, option.shard_optimizer})) continue;
      // On one group of devices, smaller micro-batches only save memory.
      if (try_option(option) && stages == 1 && !is_cramped(option))
        settled.emplace(option.layout, option.shard_optimizer);
    }
  }

  // Whether memory may have kept a replica from the share that its speed deserves.
  bool is_cramped(const Option& option) const {
    const ReplicaGroup& group = *option.groups->front();
    const Load load{.nodes = {0, model_.node_count()},
                    .shards = option.shard_optimizer ? group.size() : 1};
    return group.size() > 1 &&
           std::ranges::any_of(
               group.share_out(load, option.micro_batch_size).replicas,
               [&](const Replica& replica) {
                 return model_.footprint(replica.device, load, replica.share + 1).total() >
                        model_.budget(replica.device);
               });
  }

  void add_options(const Layout& layout, std::vector<Option>& options) {
    std::vector<const ReplicaGroup*>& groups = team_lists_.emplace_back();
    int64_t devices = 0;
    int64_t widest = 0;
    for (const Group& group : layout.groups) {
      check_some_share(request_, group);
      groups.push_back(&groups_.emplace_back(model_, group));
      devices += std::ssize(group);
      widest = std::max(widest, std::ssize(group));
    }
    const bool is_pinned = !request_.shares.empty() || !layout.cuts.empty();
    const bool can_shard =
        widest > 1 && request_.training && request_.can_shard && request_.optimizer_slots > 0;
    for (const int64_t size : micro_batch_sizes(layout)) {
      if (size < widest && !is_pinned) continue;  // a replica would have no samples
      const std::pair promise(model_.is_layerwise(size), estimate(groups, size));
      options.push_back({&layout, &groups, devices, size, false, promise});
      if (can_shard) options.push_back({&layout, &groups, devices, size, true, promise});
    }
  }

  std::vector<int64_t> micro_batch_sizes(const Layout& layout) const {
    if (request_.micro_batch_size > 0) return {request_.micro_batch_size};
    if (!layout.cuts.empty() && has_shared_statistics_apart(model_.graph(), layout.cuts)) {
      return {request_.batch_size};
    }
    std::vector<int64_t> sizes;
    for (const int64_t count : geometric_sizes(request_.batch_size)) {
      sizes.push_back(divide_up(request_.batch_size, count));
    }
    sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
    return sizes;
  }

  // A step's time if the work could be divided perfectly. O(stages).
  double estimate(const std::vector<const ReplicaGroup*>& groups, int64_t micro_batch_size) const {
    const Load everything{.nodes = {0, model_.node_count()}};
    const auto stages = static_cast<double>(groups.size());
    const double gradient_bytes = model_.weights(everything.nodes).trainable_bytes / stages;
    double rate = 0;
    double reduce = 0;
    for (const ReplicaGroup* group : groups) {
      const int64_t share = divide_up(micro_batch_size, group->size());
      for (const int device : {group->devices().front(), group->devices().back()}) {
        rate += 0.5 / model_.seconds(device, everything, share);
      }
      reduce = std::max(reduce, model_.network().all_reduce_seconds(group->ring(), group->size(),
                                                                    gradient_bytes));
    }
    double pace = 1 / rate;
    if (groups.size() > 1) {
      const auto share = static_cast<double>(divide_up(micro_batch_size, groups[0]->size()));
      pace = std::max(pace, model_.network().transfer_seconds(
                                groups[0]->devices()[0], groups[1]->devices()[0],
                                share * model_.crossing_bytes(model_.node_count() / 2)));
    }
    // One group's options keep their order, from the largest micro-batch down.
    const auto micro_batches =
        static_cast<double>(divide_up(request_.batch_size, micro_batch_size));
    return (micro_batches + stages - 1) * pace * (groups.size() == 1 ? micro_batches : 1) + reduce;
  }

  // Returns whether it fits without recomputation.
  bool try_option(const Option& option) {
    PlanChoices choices{.groups = *option.groups,
                        .cuts = option.layout->cuts,
                        .micro_batch_size = option.micro_batch_size,
                        .shard_optimizer = option.shard_optimizer};
    if (try_choices(choices, option)) {
      choices.eager =
          choices.groups.size() > 1 && request_.batch_size > 2 * option.micro_batch_size;
      if (choices.eager) try_choices(choices, option);
      return true;
    }
    if (!request_.training || !state_could_fit(option)) return false;
    for (choices.segments = 1; choices.segments <= 32; choices.segments *= 2) {
      if (try_choices(choices, option)) break;
    }
    return false;
  }

  bool state_could_fit(const Option& option) const {
    const auto [bytes, trainable_bytes] = model_.weights({0, model_.node_count()});
    double room = 0;
    for (const ReplicaGroup* group : *option.groups)
      room += group->budget() / static_cast<double>(group->size());
    return bytes + trainable_bytes * (1 + (option.shard_optimizer ? 0 : request_.optimizer_slots)) <
           room;
  }

  // Returns whether it fits.
  bool try_choices(PlanChoices choices, const Option& option) {
    const auto stages = static_cast<double>(choices.groups.size());
    const double realizing = 3 * static_cast<double>(option.devices) + 20 * stages +
                             static_cast<double>(model_.profile().devices.size()) / 8;
    const bool is_placed = !choices.cuts.empty();
    const bool cuts_fit = is_placed || find_cuts(model_, choices);
    effort_left_ -= cuts_fit ? 300 * stages : 30;
    if (!cuts_fit && effort_left_ <= 0 && explained_.contains({stages > 1, option.devices}))
      return false;
    explained_.emplace(stages > 1, option.devices);

    Candidate candidate = realize(model_, choices);
    effort_left_ -= realizing;
    const bool is_small = option.devices <= 4;
    const bool is_near = !search_.chosen || is_placed || is_small ||
                         candidate.prediction.step_seconds < 2 * chosen().prediction.step_seconds;
    if (stages > 1 && is_near) {
      // No one candidate may take all that is left.
      const auto allowed = static_cast<int64_t>(std::max(0.0, effort_left_) / 50 / realizing);
      int64_t tries = allowed;
      candidate =
          refine_cuts(model_, choices, [&](NodeId node) { return placed_[node] < 0; }, tries);
      if (is_small) candidate = refine_stages(model_, std::move(candidate), tries);
      effort_left_ -= static_cast<double>(allowed - tries) * realizing;
    }
    const bool fits = candidate.prediction.fits();
    const bool is_possible =
        is_placed || std::ranges::all_of(candidate.plan.stages, [&](const Stage& stage) {
          return model_.can_cut(stage.nodes.begin);
        });
    if (is_possible) consider(std::move(candidate));
    return fits && is_possible;
  }

  const Candidate& chosen() const { return search_.best.at(*search_.chosen); }

  // Lower is better. A more elaborate plan must gain a little, so that noise in the profile does
  // not choose it. All the cores as one device are measured apart from the rest, and so must gain
  // more. A layerwise step also costs time in a file, which no profile has measured.
  std::pair<bool, double> rank(const Candidate& candidate) const {
    const Family family = family_of(candidate.plan, model_.profile());
    const double handicap = family == Family::all_cores ? 0.05 : 0.001 * static_cast<int>(family);
    return {
        model_.is_layerwise(candidate.plan.micro_batch_size),
        candidate.prediction.step_seconds * (1 + handicap + (candidate.plan.eager ? 0.002 : 0))};
  }

  void consider(Candidate candidate) {
    const Family family = family_of(candidate.plan, model_.profile());
    if (const auto known = search_.best.find(family); known != search_.best.end()) {
      const Prediction& theirs = known->second.prediction;
      const bool both_fit = theirs.fits() && candidate.prediction.fits();
      if (both_fit ? rank(candidate) >= rank(known->second) : !candidate.prediction.beats(theirs))
        return;
    }
    if (candidate.prediction.fits() && (!search_.chosen || rank(candidate) < rank(chosen()))) {
      search_.chosen = family;
    }
    search_.best[family] = std::move(candidate);
  }

  const CostModel& model_;
  const PlanRequest& request_;
  std::vector<int> placed_;
  double effort_left_;
  std::deque<ReplicaGroup> groups_;
  std::deque<std::vector<const ReplicaGroup*>> team_lists_;
  std::set<std::pair<bool, int64_t>> explained_;
  Search search_;
};

void defer_if_it_fits(const CostModel& model, Candidate& candidate) {
  Plan plan = candidate.plan;
  plan.defers_weight_gradients =
      model.request().training && gains_from_deferring(model.graph(), plan);
  if (const Prediction prediction = predict(model, plan); prediction.fits())
    candidate = {plan, prediction};
}

}  // namespace

Family family_of(const Plan& plan, const Profile& profile) {
  const std::vector<Replica>& first = plan.stages.front().replicas;
  bool is_pipeline = false;
  bool has_replicas = false;
  for (const Stage& stage : plan.stages) {
    is_pipeline |= stage.replicas[0].device != first[0].device;
    has_replicas |= stage.replicas.size() > 1;
  }
  if (is_pipeline) return has_replicas ? Family::hybrid : Family::pipeline;
  if (profile.devices[first[0].device].is_all_cores) return Family::all_cores;
  if (plan.stages.size() > 1) return Family::recomputation;
  if (plan.micro_batches() > 1) return Family::accumulation;
  if (!has_replicas) return Family::one_device;
  if (plan.shard_optimizer) return Family::sharded;
  const auto devices = std::ranges::count(profile.devices, false, &ProfiledDevice::is_all_cores);
  return std::ssize(first) == devices ? Family::all_replicas : Family::some_replicas;
}

Search find_plan(const CostModel& model, double effort) {
  Search search = Planner(model, effort).run();
  if (search.chosen) defer_if_it_fits(model, search.best.at(*search.chosen));
  return search;
}

std::optional<Plan> pinned_plan(const Graph& graph, const PlanRequest& request, int device_count) {
  Layout layout{.groups = {Group(device_count)}, .cuts = {0, std::ssize(graph.nodes)}};
  std::iota(layout.groups[0].begin(), layout.groups[0].end(), 0);
  if (!request.placement.empty()) {
    if (std::ranges::count(placed_nodes(graph, request.placement), -1) > 0) return std::nullopt;
    layout =
        placed_layouts(graph, request.placement, std::vector<std::string>(device_count), false)[0];
  }
  if (layout.groups.size() > 1 && request.micro_batch_size == 0) return std::nullopt;
  if (layout.groups[0].size() > 1 && request.shares.empty()) return std::nullopt;

  Plan plan{.batch_size = request.batch_size,
            .micro_batch_size =
                request.micro_batch_size > 0 ? request.micro_batch_size : request.batch_size,
            .batch_norm = request.batch_norm,
            .overlap = request.overlap};
  for (size_t index = 0; index < layout.groups.size(); ++index) {
    const Group& group = layout.groups[index];
    check_some_share(request, group);
    Stage& stage = plan.stages.emplace_back(Range{layout.cuts[index], layout.cuts[index + 1]});
    std::vector<double> weights;
    for (const int device : group)
      weights.push_back(request.shares.empty() ? 1 : request.shares[device]);
    for (const int64_t share : apportion(plan.micro_batch_size, weights)) {
      stage.replicas.push_back({.device = group[stage.replicas.size()], .share = share});
    }
  }
  plan.defers_weight_gradients = request.training && gains_from_deferring(graph, plan);
  return plan;
}

namespace {

// The smallest pieces that cost next to nothing. Rows cannot change hands once they have gone into
// the batch's statistics, so most of the work must come before those. User code needs to know who
// has which rows before it begins.
Stealing choose_stealing(const CostModel& model, const Plan& plan) {
  constexpr double kMostOverhead = 0.02;
  constexpr int64_t kTile = 32;  // fewer rows than this slow the kernels
  const Graph& graph = model.graph();
  const Stage& stage = plan.stages.front();
  if (!model.request().can_steal || plan.stages.size() > 1 || plan.micro_batches() > 1 ||
      stage.recompute || std::ranges::min(stage.replicas, {}, &Replica::most).most == 0 ||
      (plan.batch_norm == BatchNorm::local && has_statistics(graph)) ||
      std::ranges::any_of(graph.parameters, &Parameter::is_carried) ||
      !std::ranges::is_sorted(stage.replicas, {}, &Replica::device))
    return {};
  Range head;
  while (head.end < model.node_count() && !graph.uses_batch(head.end)) ++head.end;
  const Replica least = std::ranges::min(stage.replicas, {}, &Replica::share);
  const auto seconds = [&](Range nodes, int64_t rows) {
    return model.seconds(least.device, {.nodes = nodes}, rows);
  };
  const double step = seconds(stage.nodes, least.share);
  if (head.empty() || seconds(head, least.share) < step / 2) return {};
  const int64_t half_zone = least.share / Stealing::kSharePerHalfZone;
  for (const int64_t pieces : {8, 4, 2}) {
    const int64_t rows = half_zone / pieces / kTile * kTile;
    if (rows == 0) continue;
    const double apart = seconds(head, least.share - pieces * rows) +
                         static_cast<double>(pieces) * seconds(head, rows);
    if (apart - seconds(head, least.share) <= kMostOverhead * step) return {rows, head.end};
  }
  return {};
}

}  // namespace

void allow_rebalancing(const CostModel& model, Plan& plan) {
  if (!model.request().shares.empty()) return;
  // Activations grow no faster than the share, so this errs on the safe side.
  const std::vector<double> planned = predict(model, plan).memory_bytes;
  Plan empty = plan;
  for (Stage& stage : empty.stages) {
    for (Replica& replica : stage.replicas) replica.share = 0;
  }
  const std::vector<double> state = predict(model, empty).memory_bytes;
  for (Stage& stage : plan.stages) {
    for (auto& [device, share, most] : stage.replicas) {
      if (stage.replicas.size() == 1 || share == 0) continue;
      const double growth =
          (model.budget(device) - state[device]) / (planned[device] - state[device]);
      most =
          std::max(share, static_cast<int64_t>(std::min(static_cast<double>(plan.micro_batch_size),
                                                        growth * static_cast<double>(share))));
    }
  }
  plan.stealing = choose_stealing(model, plan);
}

}  // namespace abreast::engine
