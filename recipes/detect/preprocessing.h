#pragma once

#include <ATen/core/Tensor.h>

#include "common/rng.h"
#include "detect/dataset.h"

namespace recipes::detect {

// Describes how an image is resized, placed and recoloured on the grey canvas that is the network's
// input.
struct ImageTransform {
  // Scales the image to fit the canvas, keeps its aspect ratio, and centres it.
  static ImageTransform letterbox(Size image, Size canvas);
  // Randomly scales, stretches, shifts, flips and recolours the image.
  static ImageTransform augmented(Size image, Size canvas, Rng rng);

  Box to_canvas(const Box& box) const;
  Box to_image(const Box& box) const;
  // Loads and transforms the image. The result has shape (height, width, 3) and values from 0 to 1.
  at::Tensor apply(const Path& path) const;

  Size image;
  Size canvas;
  Size scaled;
  // The scaled image may extend beyond the canvas, so its offsets may be negative.
  int64_t left = 0;
  int64_t top = 0;
  bool flips = false;
  // The hue shift is a fraction of a full turn.
  double hue = 0;
  double saturation = 1;
  double exposure = 1;
};

}  // namespace recipes::detect
