#include "core/plan/plan_choices.h"

#include <algorithm>
#include <cmath>

namespace abreast::engine {
namespace {

// The ways in which a stage may run: without recomputation, with it, or either.
std::vector<Load> loads_for(const CostModel& model, const PlanChoices& choices, size_t stage,
                            Range nodes) {
  const auto hops = static_cast<int64_t>(choices.groups.size() - 1 - stage);
  const int64_t micro_batches = divide_up(model.request().batch_size, choices.micro_batch_size);
  Load load{.nodes = nodes,
            .window = std::min(micro_batches, window_before(hops, choices.eager)),
            .shards = choices.shard_optimizer ? choices.groups[stage]->size() : 1,
            .recompute = choices.segments > 1 || (choices.segments == 1 && hops > 0),
            .segments = std::max<int64_t>(1, choices.segments)};
  std::vector loads{load};
  if (choices.segments == 0 && load.window > 1 && model.request().training) {
    load.recompute = true;
    loads.push_back(load);
  }
  return loads;
}

// Cuts a stage into recomputed ones that each keep about as much.
void add_segments(const CostModel& model, Stage stage, int64_t count, Plan& plan) {
  const Replica& largest = *std::ranges::max_element(stage.replicas, {}, &Replica::share);
  const auto kept = [&, whole = stage.nodes](int64_t end) {
    return model.cost(largest.device, {whole.begin, end}, largest.share).kept_bytes;
  };
  const int64_t end = stage.nodes.end;
  for (int64_t index = 1; index < count; ++index) {
    const double goal = kept(end) * static_cast<double>(index) / static_cast<double>(count);
    int64_t cut =
        last_that(stage.nodes.begin + 1, end - 1, [&](int64_t c) { return kept(c) <= goal; });
    while (cut > stage.nodes.begin && !model.can_cut(cut)) --cut;
    if (cut == stage.nodes.begin) continue;
    plan.stages.push_back({{stage.nodes.begin, cut}, stage.replicas, true});
    stage.nodes.begin = cut;
  }
  plan.stages.push_back(std::move(stage));
}

// Gives each stage in turn as many nodes as it can do in this time. Returns whether that is all.
bool cut_greedily(const CostModel& model, PlanChoices& choices, double seconds) {
  const size_t count = choices.groups.size();
  choices.cuts.assign(1, 0);
  for (size_t stage = 0; stage < count; ++stage) {
    const int64_t begin = choices.cuts.back();
    const int64_t furthest = model.node_count() - static_cast<int64_t>(count - 1 - stage);
    const auto can_end_at = [&](int64_t end) {
      return std::ranges::any_of(
          loads_for(model, choices, stage, {begin, end}), [&](const Load& load) {
            return choices.groups[stage]->can_do(load, choices.micro_batch_size, seconds);
          });
    };
    if (stage + 1 == count) {
      choices.cuts.push_back(furthest);
      return can_end_at(furthest);
    }
    int64_t end = last_that(begin + 1, furthest, can_end_at);
    while (end > begin && !model.can_cut(end)) --end;
    if (end == begin) return false;
    choices.cuts.push_back(end);
  }
  return false;
}

void cut_by_memory(const CostModel& model, PlanChoices& choices) {
  const auto room = [](const ReplicaGroup* group) {
    return group->budget() / static_cast<double>(group->size());
  };
  double all_room = 0;
  for (const ReplicaGroup* group : choices.groups) all_room += room(group);
  const double all_bytes = model.weights({0, model.node_count()}).bytes;
  double goal = 0;
  choices.cuts.assign(1, 0);
  for (size_t stage = 0; stage + 1 < choices.groups.size(); ++stage) {
    goal += all_bytes * room(choices.groups[stage]) / all_room;
    const int64_t first = choices.cuts.back() + 1;
    const int64_t furthest =
        model.node_count() - static_cast<int64_t>(choices.groups.size() - 1 - stage);
    choices.cuts.push_back(std::max(first, last_that(first, furthest, [&](int64_t end) {
                                      return model.weights({0, end}).bytes <= goal;
                                    })));
  }
  choices.cuts.push_back(model.node_count());
}

void try_every_cut(const CostModel& model, PlanChoices& choices, size_t index, Candidate& best,
                   int64_t& tries) {
  if (index + 1 == choices.cuts.size()) {
    --tries;
    Candidate candidate = realize(model, choices);
    if (candidate.prediction.beats(best.prediction)) best = std::move(candidate);
    return;
  }
  int64_t& cut = choices.cuts[index];
  for (cut = choices.cuts[index - 1] + 1; cut < model.node_count() && tries > 0; ++cut) {
    if (model.can_cut(cut)) try_every_cut(model, choices, index + 1, best, tries);
  }
}

// Plans that differ in one stage's recomputation, or by one sample that goes from one replica to
// another, in one stage or in all that have such replicas.
std::vector<Plan> neighbours(const CostModel& model, const Plan& plan) {
  std::vector<Plan> plans;
  const auto stages = std::ssize(plan.stages);
  for (int64_t index = 0; model.request().training && index + 1 < stages; ++index) {
    plans.emplace_back(plan).stages[index].recompute = !plan.stages[index].recompute;
  }
  const auto add_move = [&](Range where, size_t from, size_t to) {
    Plan& moved = plans.emplace_back(plan);
    for (int64_t index = where.begin; index < where.end; ++index) {
      std::vector<Replica>& replicas = moved.stages[index].replicas;
      if (std::max(from, to) >= replicas.size() || replicas[from].share <= 1) continue;
      --replicas[from].share;
      ++replicas[to].share;
    }
  };
  for (int64_t index = 0; model.request().shares.empty() && index < stages; ++index) {
    const size_t count = plan.stages[index].replicas.size();
    for (size_t pair = 0; pair < count * count; ++pair) {
      if (pair / count == pair % count) continue;
      add_move({index, index + 1}, pair / count, pair % count);
      if (index == 0) add_move({0, stages}, pair / count, pair % count);
    }
  }
  return plans;
}

}  // namespace

Candidate realize(const CostModel& model, const PlanChoices& choices) {
  const PlanRequest& request = model.request();
  Plan plan{.batch_size = request.batch_size,
            .micro_batch_size = choices.micro_batch_size,
            .eager = choices.eager,
            .shard_optimizer = choices.shard_optimizer,
            .batch_norm = request.batch_norm,
            .overlap = request.overlap};
  for (size_t index = 0; index < choices.groups.size(); ++index) {
    Stage stage{.nodes = {choices.cuts[index], choices.cuts[index + 1]}};
    ReplicaGroup::Shares best;
    for (const Load& load : loads_for(model, choices, index, stage.nodes)) {
      ReplicaGroup::Shares sharing =
          choices.groups[index]->share_out(load, choices.micro_batch_size);
      if (best.fits && (!sharing.fits || sharing.seconds >= best.seconds)) continue;
      best = std::move(sharing);
      stage.recompute = load.recompute;
    }
    stage.replicas = std::move(best.replicas);
    add_segments(model, std::move(stage), choices.segments, plan);
  }
  plan.stages.back().recompute = false;  // it goes backward at once
  Prediction prediction = predict(model, plan);
  return {std::move(plan), std::move(prediction)};
}

bool find_cuts(const CostModel& model, PlanChoices& choices) {
  if (!cut_greedily(model, choices, INFINITY)) {
    cut_by_memory(model, choices);
    return false;
  }
  if (choices.groups.size() == 1) return true;
  const Load everything{.nodes = {0, model.node_count()}, .recompute = true};
  double enough = 0;
  for (const ReplicaGroup* group : choices.groups) {
    enough = std::max(enough,
                      model.seconds(group->devices().back(), everything, choices.micro_batch_size));
  }
  std::vector<int64_t> best = choices.cuts;
  // It bisects by ratio, since the answer may be thousands of times less than the starting point.
  for (double too_short = enough * 1e-6; enough > 1.005 * too_short;) {
    const double middle = std::sqrt(too_short * enough);
    const bool possible = cut_greedily(model, choices, middle);
    if (possible) best = choices.cuts;
    (possible ? enough : too_short) = middle;
  }
  choices.cuts = std::move(best);
  return true;
}

Candidate refine_cuts(const CostModel& model, PlanChoices choices,
                      const std::function<bool(NodeId)>& movable, int64_t& tries) {
  constexpr int64_t kReach = 12;
  constexpr int64_t kFewNodes = 8;
  Candidate best = realize(model, choices);
  if (model.node_count() <= kFewNodes && model.request().placement.empty()) {
    try_every_cut(model, choices, 1, best, tries);
    return best;
  }
  const auto improve = [&](size_t index, int64_t direction) {
    int64_t& cut = choices.cuts[index];
    const int64_t start = cut;
    int64_t chosen = cut;
    while (tries > 0 && std::abs(cut - start) < kReach &&
           cut + direction != choices.cuts[index + direction] &&
           movable(static_cast<NodeId>(std::min(cut, cut + direction)))) {
      cut += direction;
      if (!model.can_cut(cut)) continue;
      --tries;
      Candidate moved = realize(model, choices);
      if (!moved.prediction.beats(best.prediction)) continue;
      best = std::move(moved);
      chosen = cut;
    }
    cut = chosen;
    return chosen != start;
  };
  for (bool improved = true; improved;) {
    improved = false;
    for (size_t index = 1; index + 1 < choices.cuts.size(); ++index) {
      improved |= improve(index, -1);
      improved |= improve(index, 1);
    }
  }
  return best;
}

Candidate refine_stages(const CostModel& model, Candidate candidate, int64_t& tries) {
  for (bool improved = true; improved && tries > 0;) {
    improved = false;
    for (Plan& plan : neighbours(model, candidate.plan)) {
      --tries;
      Prediction prediction = predict(model, plan);
      if (!prediction.beats(candidate.prediction)) continue;
      candidate = {std::move(plan), std::move(prediction)};
      improved = true;
    }
  }
  return candidate;
}

}  // namespace abreast::engine
