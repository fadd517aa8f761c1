#pragma once

#include <ATen/core/Tensor.h>

#include "common/dice.h"
#include "detect/folder.h"

namespace recipes::detect {

// How a picture is laid on the network's grey canvas.
struct Framing {
  // As large as fits, in the middle, in its own proportions.
  static Framing letterbox(Size picture, Size canvas);
  // Scaled, stretched, moved, mirrored and recoloured at random.
  static Framing augmented(Size picture, Size canvas, Dice dice);

  Box to_canvas(const Box& box) const;
  Box to_picture(const Box& box) const;
  // (height, width, 3), from 0 to 1.
  at::Tensor paint(const Path& path) const;

  Size picture;
  Size canvas;
  Size scaled;
  int64_t left = 0;  // it may reach past the canvas
  int64_t top = 0;
  bool mirrors = false;
  double hue = 0;  // in turns
  double saturation = 1;
  double exposure = 1;
};

}  // namespace recipes::detect
