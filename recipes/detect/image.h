#pragma once

#include <ATen/core/Tensor.h>

#include "common/files.h"
#include "detect/boxes.h"

namespace recipes::detect {

// Holds an EXIF orientation as the operations that turn the stored pixels upright. They apply in
// the order of the fields.
struct Orientation {
  bool transposes = false;
  bool flips_columns = false;
  bool flips_rows = false;

  // Maps a box from the stored image to the upright one. `size` is the upright image's size.
  Box upright(Box stored, Size size) const;
};

struct Image {
  // The pixels are upright RGB bytes, of shape (height, width, 3).
  at::Tensor pixels;
  // This is the upright size at full resolution, even if fewer pixels were decoded.
  Size size;
  Orientation orientation;
};

// Reads a JPEG, PNG or BMP file. If `min_size` is given, a JPEG may be decoded at a lower
// resolution that is at least that size, which is faster.
Image read_image(const Path& path, std::optional<Size> min_size = {});

bool has_image_extension(const Path& path);
void write_jpeg(const Path& path, const at::Tensor& pixels);

}  // namespace recipes::detect
