#pragma once

#include <ATen/core/Tensor.h>

#include "common/rng.h"
#include "detect/dataset.h"

namespace recipes::detect {

// How a picture is laid on the network's grey canvas.
struct ImageTransform {
  // As large as fits, in the middle, in its own proportions.
  static ImageTransform letterbox(Size image, Size canvas);
  // Scaled, stretched, moved, mirrored and recoloured at random.
  static ImageTransform augmented(Size image, Size canvas, Rng rng);

  Box to_canvas(const Box& box) const;
  Box to_image(const Box& box) const;
  // (height, width, 3), from 0 to 1.
  at::Tensor apply(const Path& path) const;

  Size image;
  Size canvas;
  Size scaled;
  int64_t left = 0;  // it may reach past the canvas
  int64_t top = 0;
  bool flips = false;
  double hue = 0;  // in turns
  double saturation = 1;
  double exposure = 1;
};

}  // namespace recipes::detect
