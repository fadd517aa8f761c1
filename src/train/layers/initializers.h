#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "core/graph/graph.h"
#include "core/graph/settings.h"

namespace abreast::engine {

// One of Keras' initializers, for a parameter of this shape.
Initializer read_initializer(Settings settings, const Shape& shape);

// Fills a contiguous host tensor with the parameter, or with its columns from `first_column` on.
// The values depend only on the seed and the parameter.
void initialize(const Parameter& parameter, uint64_t seed, const at::Tensor& out,
                int64_t first_column = 0);

}  // namespace abreast::engine
