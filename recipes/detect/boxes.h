#pragma once

#include <nlohmann/json.hpp>

namespace recipes::detect {

// Coordinates are in pixels from the image's top left corner, so the first pixel spans 0 to 1.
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
  // A model is neither required to detect a difficult object nor penalised for detecting it.
  bool is_difficult = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Object, name, box, is_difficult)

struct Detection {
  std::string name;
  Box box;
  double score = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Detection, name, box, score)

// Returns the intersection over union of two boxes.
double iou(const Box& a, const Box& b);

// Returns the detections by decreasing score. It drops each one whose IoU with a better detection
// of the same class exceeds `nms_iou`.
std::vector<Detection> non_max_suppression(std::vector<Detection> detections, double nms_iou);

}  // namespace recipes::detect
