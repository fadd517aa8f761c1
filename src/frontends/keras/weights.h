#pragma once

#include "core/job/heartbeat.h"
#include "frontends/keras/layouts.h"
#include "runtime/executor/state_transfer.h"

// Moves weights and optimizer state between Keras' files and the workers' stores. Each worker reads
// only what it holds, and the writer gets the rest a little at a time.
namespace abreast::engine::keras {

// `graph` is the architecture's, rewritten.
struct ModelState {
  const StoredArchitecture& architecture;
  const Graph& graph;
  const ParameterStore& store;
  Heartbeat& heartbeat;
};

// Those that have no source are drawn from their initializers.
void load_weights(const WeightSources& sources, const ModelState& model, uint64_t seed);

// It passes over the state of weights that have since been frozen.
void load_optimizer_state(const StoredState& state, const ModelState& model, Optimizer& optimizer);

// Writes model.weights.h5 or, for the legacy format, the whole model with `config` in it. Every
// member of the gatherer's group calls it, and the first writes the file.
void save_weights(const ModelState& model, const Optimizer& optimizer, SaveFormat format,
                  const Json& config, StateGatherer gatherer, int descriptor);

// Those of stateful layers, in a file that has nothing else.
void save_states(const ModelState& model, StateGatherer gatherer, int descriptor);

}  // namespace abreast::engine::keras
