#pragma once

// Describes plans in words.

#include <string>
#include <vector>

#include "core/plan/plan.h"

namespace abreast::engine {

// The user's layers in a run of nodes, each once.
std::vector<std::string> layers_in(const Graph& graph, Range nodes);
std::vector<std::string> layers_on(const Graph& graph, const Plan& plan, int device);

// "128 on cpu:0 + 128 on cpu:1". `devices` are names, by id.
std::string describe_shares(const Stage& stage, const std::vector<std::string>& devices);

std::string describe_layerwise(const Graph& graph, const Plan& plan);

// How the batch is shared, and then a line for each stage if there are several.
std::vector<std::string> describe_plan(const Graph& graph, const Plan& plan,
                                       const std::vector<std::string>& devices);

}  // namespace abreast::engine
