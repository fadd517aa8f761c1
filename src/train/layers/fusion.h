#pragma once

#include "core/graph/graph.h"

namespace abreast::engine {

// Has each batch normalisation apply the ReLU that follows it in the same pass, and any addition of
// a residual between the two. Their nodes stay, with nothing to do, so that plans and placements
// mean what they did.
void fuse_rectifiers(Graph& graph);

}  // namespace abreast::engine
