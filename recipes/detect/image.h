#pragma once

#include <ATen/core/Tensor.h>

#include "common/files.h"
#include "detect/boxes.h"

namespace recipes::detect {

// EXIF's, as the steps that take stored pixels upright, in this order.
struct Orientation {
  bool transposes = false;
  bool flips_columns = false;
  bool flips_rows = false;

  // `size` is the upright one.
  Box upright(Box stored, Size size) const;
};

struct Image {
  at::Tensor pixels;  // (height, width, 3) bytes of red, green and blue, upright
  Size size;          // upright, and in full
  Orientation orientation;
};

// JPEG, PNG or BMP. Given the size that is `enough`, it may decode fewer pixels, which is faster.
Image read_image(const Path& path, std::optional<Size> min_size = {});

bool has_image_extension(const Path& path);
void write_jpeg(const Path& path, const at::Tensor& pixels);

}  // namespace recipes::detect
