#pragma once

#include <ATen/core/Tensor.h>

#include "detect/boxes.h"

namespace recipes::detect {

// Frames it in its class's colour, under its name and score. The font has ASCII alone.
void draw(const at::Tensor& pixels, const Detection& detection, int64_t class_index);

}  // namespace recipes::detect
