#pragma once

// Random graphs, profiles and plans, for RapidCheck. The graphs have no operations.

#include <algorithm>
#include <numeric>

#include "core/plan/cost_model.h"
#include "support/property.h"

namespace abreast::engine::testing {

inline double pick_amount(double least, double most) {
  return least * std::pow(most / least, static_cast<double>(pick(0, 100)) / 100);
}

// With skip connections, tied and frozen weights, batch statistics, two inputs and two outputs.
inline Graph random_graph(int64_t nodes) {
  Graph graph;
  graph.add_input({pick(1, 500)});
  ValueId last = graph.add_input({pick(1, 500)});
  for (int64_t id = 0; id < nodes; ++id) {
    Node node{.layers = {fmt::format("n{}", id)}, .inputs = {last}};
    if (pick(0, 2) == 0) node.inputs.push_back(static_cast<ValueId>(pick(0, last)));
    const int64_t owner = pick(0, 4) == 0 ? pick(0, id) : id;
    node.parameters.push_back(graph.add_parameter(
        {.name = fmt::format("w{}", owner),
         .shape = {100'000 * (1 + owner * 7 % 5)},
         .role = owner % 5 == 3 ? Parameter::Role::frozen : Parameter::Role::trainable}));
    if (pick(0, 5) == 0) {
      node.parameters.push_back(
          graph.add_parameter({fmt::format("s{}", id), {8}, Parameter::Role::statistic}));
    }
    last = graph.add_node(node, {{pick(1, 50'000)}}).front();
  }
  graph.outputs = {last};
  if (const auto other = static_cast<ValueId>(pick(2, last)); other != last)
    graph.outputs.push_back(other);
  return graph;
}

// Costs that rise in a straight line from 0 samples.
inline NodeCost linear_cost(double fixed_seconds, double seconds_each, double kept_each,
                            double scratch_each) {
  const auto line = [](double fixed, double each) {
    return std::vector{fixed + each, fixed + 64 * each};
  };
  return {line(fixed_seconds, seconds_each), line(fixed_seconds, 2 * seconds_each),
          line(0, kept_each), line(0, scratch_each)};
}

inline Profile random_profile(const Graph& graph, int devices) {
  Profile profile{.within_host = {pick_amount(1e-6, 1e-4), pick_amount(1e8, 1e11)},
                  .between_hosts = {pick_amount(1e-5, 1e-3), pick_amount(1e7, 1e10)}};
  for (const char* name : {"a", "b"}) {
    DeviceKind kind{name, {1, 64}, {}, 1e-5, pick_amount(1e-11, 1e-9)};
    for (size_t id = 0; id <= graph.nodes.size(); ++id) {
      kind.nodes.push_back(linear_cost(pick_amount(1e-6, 1e-4), pick_amount(1e-4, 1e-2),
                                       pick_amount(1e4, 3e6), pick_amount(1e3, 1e5)));
    }
    profile.kinds.push_back(kind);
  }
  for (int id = 0; id < devices; ++id) {
    profile.devices.push_back({.name = fmt::format("gpu:{}", id),
                               .host = pick(0, 2) == 0 ? "far" : "near",
                               .kind = static_cast<int>(pick(0, 1)),
                               .speed = pick(0, 2) == 0 ? 0.5 : 1,
                               .memory_bytes = static_cast<int64_t>(pick_amount(1.5e7, 2e8))});
  }
  return profile;
}

// Any plan at all: stages on devices that overlap or return, and shares of zero.
inline Plan random_plan(const Graph& graph, int devices) {
  Plan plan{.batch_size = pick(1, 40),
            .eager = pick(0, 1) == 0,
            .shard_optimizer = pick(0, 1) == 0,
            .bucket_bytes = pick(1, 3'000'000),
            .overlap = pick(0, 1) == 0};
  plan.micro_batch_size = divide_up(plan.batch_size, pick(1, 7));
  for (int64_t begin = 0; begin < std::ssize(graph.nodes); begin = plan.stages.back().nodes.end) {
    Stage stage{.nodes = {begin, std::min<int64_t>(begin + pick(1, 3), std::ssize(graph.nodes))},
                .recompute = pick(0, 2) == 0};
    std::vector<double> weights;
    for (int64_t first = pick(0, devices - 1), i = 0; i < devices; ++i) {
      if (i > 0 && pick(0, 1) == 0) continue;
      stage.replicas.push_back({.device = static_cast<int>((first + i) % devices)});
      weights.push_back(static_cast<double>(pick(i == 0 ? 1 : 0, 3)));
    }
    auto replica = stage.replicas.begin();
    for (const int64_t share : apportion(plan.micro_batch_size, weights)) replica++->share = share;
    plan.stages.push_back(stage);
  }
  return plan;
}

}  // namespace abreast::engine::testing
