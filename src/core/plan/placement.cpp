#include "core/plan/placement.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "core/graph/names.h"
#include "core/hardware/device.h"

namespace abreast::engine {
namespace {

using Names = std::vector<std::string>;

Error unknown(std::string_view what, const std::string& name, const Names& known) {
  return bad_input("--place: there is no {} '{}'", what, name)
      .with_hint(fmt::format("did you mean '{}'?", nearest(name, known)));
}

int find_device(const std::string& text, const Names& devices) {
  std::string name = text;
  try {
    name = parse_device(text).name();
  } catch (const Error&) {
    throw unknown("device", text, devices);
  }
  const auto found = std::ranges::find(devices, name);
  if (found == devices.end()) throw unknown("device in this job named", text, devices);
  return static_cast<int>(found - devices.begin());
}

// For each device of the pattern, it and the devices that repeat it.
std::map<int, Group> repeat(const std::set<int>& pattern, const Names& hosts) {
  std::map<int, Group> groups;
  for (const int device : pattern) groups[device] = {device};
  std::map<std::string, Group> filling;
  for (int device = *pattern.begin(); device < std::ssize(hosts); ++device) {
    if (pattern.contains(device)) continue;
    Group& next = filling[hosts[device]];
    next.push_back(device);
    if (next.size() < pattern.size()) continue;
    auto copy = next.begin();
    for (auto& [original, group] : groups) group.push_back(*copy++);
    next.clear();
  }
  return groups;
}

// Free nodes stay with the placed node before them. Those at the start go with the first.
std::vector<int> with_neighbours(std::vector<int> devices) {
  int current = *std::ranges::find_if(devices, [](int device) { return device >= 0; });
  for (int& device : devices) device = current = device >= 0 ? device : current;
  return devices;
}

// Free nodes go to the spare devices, about as many to each.
std::vector<int> with_spares(std::vector<int> devices, const Group& spares) {
  const auto free = std::ranges::count(devices, -1);
  int64_t given = 0;
  for (int& device : devices) {
    if (device < 0) device = spares[given++ * std::ssize(spares) / free];
  }
  return devices;
}

}  // namespace

PlaceRule parse_place_rule(std::string_view text) {
  const size_t equals = text.rfind('=');
  PlaceRule rule{.layers = std::string(trim(text.substr(0, equals)))};
  if (equals != std::string_view::npos) rule.device = trim(text.substr(equals + 1));
  if (rule.layers.empty() || rule.device.empty()) {
    throw bad_input("expected LAYERS=DEVICE, such as 'd0..d3=gpu:0', not '{}'", text);
  }
  return rule;
}

std::map<std::string, int> resolve_placement(const std::vector<PlaceRule>& rules,
                                             const Names& layers, const Names& devices) {
  std::map<std::string, int> placement;
  // The rules are applied last first, so that one which later rules have wholly overridden can be
  // refused.
  for (const PlaceRule& rule : std::vector(rules.rbegin(), rules.rend())) {
    const int device = find_device(rule.device, devices);
    bool is_obeyed = false;
    for (const std::string& layer : select_layers("--place", rule.layers, layers)) {
      is_obeyed |= placement.emplace(layer, device).first->second == device;
    }
    if (is_obeyed) continue;
    throw bad_input("--place {}={} has no effect: later rules place those layers elsewhere",
                    rule.layers, rule.device)
        .with_hint("put the general rule first, and its exceptions after it");
  }
  return placement;
}

std::vector<int> placed_nodes(const Graph& graph, const std::map<std::string, int>& placement) {
  std::vector<int> devices;
  for (const Node& node : graph.nodes) {
    int& device = devices.emplace_back(-1);
    for (const std::string& layer : node.layers) {
      const auto placed = placement.find(layer);
      if (placed == placement.end()) continue;
      if (device >= 0 && device != placed->second) {
        throw bad_input("--place parts the layers of '{}', which the profile has as one node",
                        node.name);
      }
      device = placed->second;
    }
  }
  return devices;
}

std::vector<Layout> placed_layouts(const Graph& graph, const std::map<std::string, int>& placement,
                                   const Names& hosts, bool widened) {
  const std::vector<int> placed = placed_nodes(graph, placement);
  std::set<int> pattern(placed.begin(), placed.end());
  Group spares;
  if (pattern.erase(-1) > 0) {
    for (int device = 0; device < (widened ? std::ssize(hosts) : *pattern.rbegin()); ++device) {
      if (!pattern.contains(device) && hosts[device] == hosts[*pattern.begin()]) {
        spares.push_back(device);
      }
    }
    pattern.insert(spares.begin(), spares.end());
  }
  std::vector<std::vector<int>> assignments{with_neighbours(placed)};
  if (!spares.empty()) assignments.push_back(with_spares(placed, spares));

  const std::map<int, Group> groups = repeat(pattern, hosts);
  std::vector<Layout> layouts;
  for (const std::vector<int>& devices : assignments) {
    Layout& layout = layouts.emplace_back();
    for (int64_t node = 0; node < std::ssize(devices); ++node) {
      if (node > 0 && devices[node] == devices[node - 1]) continue;
      layout.groups.push_back(groups.at(devices[node]));
      layout.cuts.push_back(node);
    }
    layout.cuts.push_back(std::ssize(devices));
  }
  return layouts;
}

}  // namespace abreast::engine
