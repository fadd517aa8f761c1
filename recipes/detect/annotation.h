#pragma once

#include "common/files.h"
#include "detect/boxes.h"

namespace recipes::detect {

// A Pascal VOC file, as far as it can be read without its picture.
struct Annotation {
  std::string file_name;        // often wrong
  Size size;                    // often 0
  std::vector<Object> objects;  // with the boxes' numbers as the file has them
  bool has_fractions = false;   // of the picture's sides, in place of pixels

  // `picture` is the size of what the box was drawn on.
  Box in_pixels(const Box& given, Size image) const;
};

// Its errors do not name the file.
Annotation parse_annotation(const std::string& bytes);

}  // namespace recipes::detect
