#pragma once

#include <ATen/core/Tensor.h>

#include "detect/boxes.h"

namespace recipes::detect {

// Draws the detection's box in its class's colour, labelled with its name and score. The font has
// only ASCII characters.
void draw(const at::Tensor& pixels, const Detection& detection, int64_t class_index);

}  // namespace recipes::detect
