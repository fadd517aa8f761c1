#pragma once

#include "detect/dataset.h"

namespace recipes::detect {

// Holds the size of a box, in pixels of the network's input.
struct BoxSize {
  double width = 0;
  double height = 0;

  double area() const { return width * height; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BoxSize, width, height)

// Returns the sizes of all objects of the given classes, after their images are letterboxed.
std::vector<BoxSize> box_sizes_in(const std::vector<ImageRecord>& records,
                                  const std::vector<std::string>& classes, Size canvas);

// Clusters the boxes by k-means with 1 - IoU as the distance (Redmon and Farhadi, 2017). Returns
// the anchors in order of increasing area.
std::vector<BoxSize> find_anchors(const std::vector<BoxSize>& boxes, int64_t count);

// Returns the index of the anchor that has the highest IoU with the box.
size_t best_anchor(const BoxSize& box, const std::vector<BoxSize>& anchors);
double mean_iou(const std::vector<BoxSize>& boxes, const std::vector<BoxSize>& anchors);

// Formats the anchors as Darknet does, for example "10,13, 16,30".
std::string anchors_text(const std::vector<BoxSize>& anchors);
std::vector<BoxSize> parse_anchors(const std::vector<std::string>& numbers);

}  // namespace recipes::detect
