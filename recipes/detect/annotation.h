#pragma once

#include "common/files.h"
#include "detect/boxes.h"

namespace recipes::detect {

// Holds what can be read from a Pascal VOC file without opening its image.
struct Annotation {
  // Real data sets often have the wrong name here.
  std::string file_name;
  // Real data sets often have a size of 0 here.
  Size size;
  // The boxes have the coordinates that the file gives, without conversion.
  std::vector<Object> objects;
  // This is true if the coordinates are fractions of the image's size and not pixels.
  bool has_fractions = false;

  // Converts a box from the file to pixels. `image` is the size of the image that it was drawn on.
  Box in_pixels(const Box& given, Size image) const;
};

// Parses a Pascal VOC file. Errors do not name the file, so the caller must add that.
Annotation parse_annotation(const std::string& bytes);

}  // namespace recipes::detect
