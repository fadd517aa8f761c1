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

struct Picture {
  at::Tensor pixels;  // (height, width, 3) bytes of red, green and blue, upright
  Size size;          // upright, and in full
  Orientation orientation;
};

// JPEG, PNG or BMP. Given the size that is `enough`, it may decode fewer pixels, which is faster.
Picture read_picture(const Path& path, std::optional<Size> enough = {});

bool has_picture_name(const Path& path);
void write_jpeg(const Path& path, const at::Tensor& pixels);

}  // namespace recipes::detect
