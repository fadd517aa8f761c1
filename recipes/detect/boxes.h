#pragma once

#include <nlohmann/json.hpp>

namespace recipes::detect {

// In pixels from the picture's top left corner, so that the first pixel spans 0 to 1.
struct Box {
  double left = 0;
  double top = 0;
  double right = 0;
  double bottom = 0;

  double width() const { return right - left; }
  double height() const { return bottom - top; }
  double area() const { return width() > 0 && height() > 0 ? width() * height() : 0; }
  Box intersect(const Box& other) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Box, left, top, right, bottom)

struct Size {
  int64_t width = 0;
  int64_t height = 0;

  bool operator==(const Size&) const = default;
  Size transposed() const { return {height, width}; }
  Box box() const { return {0, 0, static_cast<double>(width), static_cast<double>(height)}; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Size, width, height)

struct Object {
  std::string name;
  Box box;
  bool is_difficult = false;  // to find it is neither asked nor held against a model
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Object, name, box, is_difficult)

struct Detection {
  std::string name;
  Box box;
  double score = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Detection, name, box, score)

// Intersection over union.
double iou(const Box& a, const Box& b);

// Best first, less each that overlaps a better one of its class by more than `most_iou`.
std::vector<Detection> non_max_suppression(std::vector<Detection> detections, double nms_iou);

}  // namespace recipes::detect
