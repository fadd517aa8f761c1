#include "core/plan/plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

Group sorted_once(Group devices) {
  std::ranges::sort(devices);
  devices.erase(std::ranges::unique(devices).begin(), devices.end());
  return devices;
}

bool have_same_devices(const Stage& one, const Stage& other) {
  return std::ranges::equal(one.replicas, other.replicas, {}, &Replica::device, &Replica::device);
}

void check_stage(const Stage& stage, size_t index, const Plan& plan, int device_count) {
  int64_t total = 0;
  for (const Replica& replica : stage.replicas) {
    if (replica.device < 0 || replica.device >= device_count) {
      throw bad_input("stage {} uses device {}, but the job's devices are 0 to {}", index,
                      replica.device, device_count - 1);
    }
    if (replica.share < 0 || replica.share > plan.micro_batch_size) {
      throw bad_input("stage {} has a share of {}", index, replica.share);
    }
    total += replica.share;
  }
  if (total != plan.micro_batch_size) {
    throw bad_input("the shares of stage {} add up to {}, not to the micro-batch's {}", index,
                    total, plan.micro_batch_size);
  }
  if (stage.devices().size() != stage.replicas.size()) {
    throw bad_input("stage {} names a device twice", index);
  }
}

void check_pooling_of(const Plan& plan, const Graph& graph) {
  if (plan.pooling.shards() &&
      (plan.stages.size() > 1 || plan.micro_batches() > 1 || plan.shard_optimizer)) {
    throw bad_input("sharded parameters need one stage, one micro-batch, and no shard_optimizer");
  }
  check_pooling(plan.pooling, graph, plan.devices());
}

}  // namespace

int rank_in(const Group& group, int device) {
  return static_cast<int>(std::ranges::lower_bound(group, device) - group.begin());
}

Group Stage::devices() const {
  Group devices(replicas.size());
  std::ranges::transform(replicas, devices.begin(), &Replica::device);
  return sorted_once(std::move(devices));
}

Range Plan::micro_batch(int64_t index, int64_t size) const {
  return {.begin = index * micro_batch_size, .end = std::min(size, (index + 1) * micro_batch_size)};
}

std::vector<int64_t> Plan::windows() const {
  std::vector<int64_t> windows(stages.size());
  int64_t hops = 0;
  for (size_t i = stages.size(); i-- > 0;) {
    windows[i] = std::min(micro_batches(), window_before(hops, eager));
    if (i > 0 && !have_same_devices(stages[i], stages[i - 1])) ++hops;
  }
  return windows;
}

std::vector<int64_t> Plan::delays() const {
  std::vector<int64_t> delays(stages.size());
  for (size_t i = 1; i < stages.size(); ++i)
    delays[i] = delays[i - 1] + (have_same_devices(stages[i], stages[i - 1]) ? 0 : 1);
  return delays;
}

Group Plan::devices() const {
  Group devices;
  for (const Stage& stage : stages) {
    std::ranges::transform(stage.replicas, std::back_inserter(devices), &Replica::device);
  }
  return sorted_once(std::move(devices));
}

std::vector<int64_t> apportion(int64_t total, std::span<const double> weights) {
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  std::vector<int64_t> parts;
  std::vector<std::pair<double, size_t>> shortfalls;
  int64_t left = total;
  for (const double weight : weights) {
    const double exact = static_cast<double>(total) * weight / sum;
    if (weight > 0) shortfalls.emplace_back(std::floor(exact) - exact, parts.size());
    parts.push_back(static_cast<int64_t>(exact));
    left -= parts.back();
  }
  std::ranges::sort(shortfalls);
  for (int64_t i = 0; i < left; ++i) ++parts[shortfalls[i].second];
  return parts;
}

std::vector<int64_t> share_sizes(const Stage& stage, int64_t batch_size) {
  std::vector<double> weights(stage.replicas.size());
  std::ranges::transform(stage.replicas, weights.begin(), &Replica::share);
  return apportion(batch_size, weights);
}

std::vector<Range> share_positions(const Stage& stage, Range micro_batch) {
  std::vector<Range> positions;
  int64_t next = micro_batch.begin;
  for (const int64_t size : share_sizes(stage, micro_batch.size())) {
    positions.push_back({.begin = next, .end = next + size});
    next += size;
  }
  return positions;
}

std::vector<bool> possible_cuts(const Graph& graph) {
  std::vector<bool> possible(graph.nodes.size() + 1, true);
  std::vector<NodeId> last_use(graph.parameters.size(), -1);
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    for (const ParameterId parameter : graph.nodes[id].parameters) {
      if (graph.parameters[parameter].role != Parameter::Role::statistic) continue;
      if (const NodeId before = last_use[parameter]; before >= 0) {
        std::fill(possible.begin() + before + 1, possible.begin() + id + 1, false);
      }
      last_use[parameter] = id;
    }
  }
  return possible;
}

bool has_statistics(const Graph& graph) {
  for (int64_t id = 0; id < std::ssize(graph.nodes); ++id) {
    if (graph.uses_batch(id)) return true;
  }
  return false;
}

bool needs_whole_batch(const Graph& graph, BatchNorm batch_norm) {
  return graph.mixes_samples() || graph.loss.traffic.collectives > 0 ||
         (batch_norm == BatchNorm::global && has_statistics(graph));
}

bool is_layerwise(const Graph& graph, const Plan& plan) {
  return plan.micro_batches() > 1 && needs_whole_batch(graph, plan.batch_norm);
}

bool gains_from_deferring(const Graph& graph, const Plan& plan) {
  return plan.delays().back() > 0 && !is_layerwise(graph, plan) &&
         std::ranges::any_of(graph.nodes, &Node::can_defer);
}

void check_one_for_each(std::string_view option, size_t entries, size_t devices) {
  if (entries == 0 || entries == devices) return;
  throw bad_input("{} gives {} for {}", option,
                  format_count(static_cast<int64_t>(entries), "value"),
                  format_count(static_cast<int64_t>(devices), "device"));
}

void check_plan(const Plan& plan, const Graph& graph, int device_count) {
  if (plan.micro_batch_size < 1 || plan.micro_batch_size > plan.batch_size) {
    throw bad_input("a micro-batch of {} is no part of a batch of {}", plan.micro_batch_size,
                    plan.batch_size);
  }
  std::vector<const Stage*> first_stage(graph.parameters.size());
  int64_t next = 0;
  for (size_t index = 0; index < plan.stages.size(); ++index) {
    const Stage& stage = plan.stages[index];
    if (stage.nodes.begin != next || stage.nodes.size() < 1) {
      throw bad_input("stage {} does not begin where the one before it ends, or is empty", index);
    }
    check_stage(stage, index, plan, device_count);
    for (; next < std::min<int64_t>(stage.nodes.end, std::ssize(graph.nodes)); ++next) {
      for (const ParameterId id : graph.nodes[next].parameters) {
        if (graph.parameters[id].role != Parameter::Role::statistic) continue;
        if (first_stage[id] != nullptr && first_stage[id] != &stage &&
            (plan.micro_batches() > 1 || first_stage[id]->devices() != stage.devices())) {
          throw bad_input(
              "two stages use {}, which needs them on the same devices, and one micro-batch",
              graph.parameters[id].name);
        }
        first_stage[id] = &stage;
      }
    }
  }
  if (plan.stages.empty() || plan.stages.back().nodes.end != std::ssize(graph.nodes)) {
    throw bad_input("the stages do not cover the model's {} nodes", graph.nodes.size());
  }
  if (plan.defers_weight_gradients && is_layerwise(graph, plan))
    throw bad_input("weight gradients cannot be deferred when micro-batches go layer by layer");
  check_pooling_of(plan, graph);
}

}  // namespace abreast::engine
