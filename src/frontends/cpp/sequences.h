#pragma once

#include "core/graph/graph.h"
#include "core/graph/settings.h"

namespace abreast::engine {

// Adds layers to a graph whose samples may differ in length, so that no result depends on the
// padding: each layer gets the mask, or zeros there, or treats every step apart.
class SequenceBuilder {
 public:
  void add_input(Graph& graph, ValueId input);
  // With no sequence among the inputs, it is a layer like any other.
  ValueId add_layer(Graph& graph, const std::string& name, const Settings& settings,
                    std::vector<ValueId> inputs);
  void finish(Graph& graph) const;

 private:
  ValueId mask_for(Graph& graph, const std::string& layer, ValueId sequence);

  std::map<int64_t, ValueId> masks_;  // by their number of steps
};

}  // namespace abreast::engine
