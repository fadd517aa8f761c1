#pragma once

#include "runtime/executor/model_part.h"

namespace abreast::engine {

// Often at first, when mistakes in a script's set-up show, and then seldom enough to cost nothing.
bool is_replica_check_due(int64_t step);

// Throws, with the first difference, unless all replicas have the same weights and the same
// settings, which are lines of "NAME is VALUE". Unlike devices may round differently, so weights
// that differ only that much are made equal again. All workers of the plan call it.
void check_replicas(const ModelPart& model, const Topology& topology,
                    const std::function<std::string()>& list_settings);

}  // namespace abreast::engine
