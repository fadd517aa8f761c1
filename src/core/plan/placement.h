#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/graph/graph.h"
#include "core/plan/layouts.h"

namespace abreast::engine {

// One --place.
struct PlaceRule {
  std::string layers;  // names, FIRST..LAST ranges and globs, between commas
  std::string device;
};

PlaceRule parse_place_rule(std::string_view text);

// The id of the device for each layer that the rules name. A later rule wins over an earlier one.
// `layers` are in the model's order.
std::map<std::string, int> resolve_placement(const std::vector<PlaceRule>& rules,
                                             const std::vector<std::string>& layers,
                                             const std::vector<std::string>& devices);

// The device of each node, or -1 if it is free.
std::vector<int> placed_nodes(const Graph& graph, const std::map<std::string, int>& placement);

// The layouts that obey a placement. The devices that it names form a pattern; if it leaves layers
// free, so do the devices before them, or all devices if `widened`. The pattern repeats, as
// replicas, on each further group of that many devices of a host, and on each other host.
std::vector<Layout> placed_layouts(const Graph& graph, const std::map<std::string, int>& placement,
                                   const std::vector<std::string>& hosts, bool widened);

}  // namespace abreast::engine
