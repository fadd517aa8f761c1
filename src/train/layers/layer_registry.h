#pragma once

#include <string>
#include <vector>

#include "core/graph/settings.h"
#include "train/layers/assembly.h"

namespace abreast::engine {

// Keras records bare operations, such as `x + y`, among a model's layers. Here their class names
// begin with this, because some are also those of layers.
inline constexpr std::string_view kOperationPrefix = "ops.";

bool is_built_in(const std::string& class_name);

// All of them, as docs/layers.md.
std::string describe_built_ins();

// Adds one use of a built-in layer to the graph, and returns its outputs.
MaskedValues add_layer(Assembly& assembly, Settings settings, LayerUse use);

// For a plain layer with one output, whose mask is let go. Using a name again shares that layer's
// weights.
ValueId add_layer(Graph& graph, const std::string& name, Settings settings,
                  const MaskedValues& inputs);

}  // namespace abreast::engine
