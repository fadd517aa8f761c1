#pragma once

// Profiles written by hand, from data sheets and guesses. Nothing here was measured.

#include <string>
#include <vector>

#include "core/graph/graph.h"
#include "core/plan/profile.h"

namespace abreast::engine::testing {

inline constexpr int64_t kGibibyte = int64_t{1} << 30;
inline constexpr Link kGigabitEthernet{1e-4, 1.17e8};

// A chain of layers, and the operations that each takes for one sample going forward.
struct MadeUpModel {
  explicit MadeUpModel(int64_t input_size) { graph.outputs = {graph.add_input({input_size})}; }

  void add(int64_t weights, int64_t outputs, double operations, bool normalises = false) {
    const std::string name = "layer_" + std::to_string(graph.nodes.size());
    Node node{.layers = {name},
              .inputs = graph.outputs,
              .parameters = {graph.add_parameter({name, {weights}})}};
    if (normalises)
      node.parameters.push_back(
          graph.add_parameter({name + "/mean", {64}, Parameter::Role::statistic}));
    graph.outputs = graph.add_node(node, {{outputs}});
    work.push_back(operations);
  }

  // A device that sustains this rate, after 30 microseconds to start each layer.
  DeviceKind on(const std::string& name, double operations_per_second) const {
    DeviceKind kind{name, {1, 64}, {}, 5e-5, 200 / operations_per_second};
    const auto line = [](double fixed, double each) {
      return std::vector{fixed + each, fixed + 64 * each};
    };
    for (size_t id = 0; id <= work.size(); ++id) {
      const bool is_loss = id == work.size();
      const double seconds = is_loss ? 0 : work[id] / operations_per_second;
      const auto bytes =
          static_cast<double>(is_loss ? 0 : 3 * graph.sample_bytes(graph.nodes[id].outputs[0]));
      kind.nodes.push_back(
          {line(3e-5, seconds), line(6e-5, 2 * seconds), line(0, bytes), line(0, bytes)});
    }
    return kind;
  }

  Graph graph;
  std::vector<double> work;
};

// A thousand layers, with 64 GiB of weights, gradients and Adam's state.
inline MadeUpModel made_up_large_model() {
  MadeUpModel model(1 << 16);
  constexpr int64_t kWeights = 4 * kGibibyte / 1000;
  for (int64_t i = 0; i < 1000; ++i)
    model.add(kWeights, 1 << 16, 2.0 * kWeights * static_cast<double>(24 + i % 17));
  return model;
}

// Hosts of eight 16 GiB cards on NVLink, joined at 100 Gbit/s. Every `slow_every`th has older
// cards.
inline Profile made_up_cluster(const MadeUpModel& model, int devices, int slow_every = 0) {
  Profile profile{.kinds = {model.on("new", 1.2e13), model.on("old", 8e12)},
                  .within_host = {5e-6, 1e11},
                  .between_hosts = {2e-5, 1.2e10}};
  for (int id = 0; id < devices; ++id) {
    profile.devices.push_back({.name = "gpu:" + std::to_string(id % 8),
                               .host = "host-" + std::to_string(id / 8),
                               .kind = slow_every > 0 && id / 8 % slow_every == 0 ? 1 : 0,
                               .memory_bytes = 16 * kGibibyte});
  }
  return profile;
}

}  // namespace abreast::engine::testing
