#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "core/graph/graph.h"

// A graph while layers are being added to it.
namespace abreast::engine {

// A value, and perhaps another that says which of its positions count: 1 where they do, and 0 for
// padding. A mask has the value's shape without its last axis.
struct MaskedValue {
  ValueId value = 0;
  std::optional<ValueId> mask;
};
using MaskedValues = std::vector<MaskedValue>;

// One call of a layer.
struct LayerUse {
  std::string name;   // that its nodes go by; a wrapped layer has its wrapper's
  std::string scope;  // that its weights go by. Using one again shares them.
  MaskedValues inputs;
  std::map<std::string, MaskedValues> keywords;
  Precision precision = Precision::fp32;  // of its dtype policy

  // What it inherits from the models and wrappers around it.
  bool trainable = true;
  bool only_infers = false;  // it was called with training=False, in a Keras that obeys that
  bool for_keras_2 = false;  // the model comes from there, or is going there
  std::string group;         // where a Keras file keeps its weights: "layers/dense_1"
  std::vector<int> place;    // its index in each model, outermost first
};

struct DeclaredWeight {
  ParameterId parameter = 0;
  std::string layer;
  std::string layer_group;
  std::string path;  // in a Keras file, from the layer's group on: "cell/vars/1"
  std::vector<int> place;
  bool is_marked_trainable = true;  // by its own layer, whatever is around that
  bool is_saved_by_keras = true;    // which a layer's state and LoRA's factors are not
};

// A frozen weight stands for itself plus `scale` times the product of two factors, as in LoRA.
struct LowRankUpdate {
  ParameterId weight = 0;
  ParameterId left = 0;
  ParameterId right = 0;
  double scale = 1;
};

struct Assembly {
  Graph& graph;
  // Adds what a wrapper holds, which may be a whole model.
  std::function<MaskedValues(const Json& layer, LayerUse use)> add_inner;
  std::vector<DeclaredWeight> weights;
  std::vector<ValueId> penalties;  // to add to each sample's loss
  std::vector<LowRankUpdate> low_rank_updates;
  std::optional<int64_t> batch_size;  // if the model's inputs fix it
};

}  // namespace abreast::engine
