#pragma once

#include "detect/dataset.h"

namespace recipes::detect {

// A box's size on the network's canvas.
struct BoxSize {
  double width = 0;
  double height = 0;

  double area() const { return width * height; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BoxSize, width, height)

// The objects of these classes, letterboxed.
std::vector<BoxSize> box_sizes_in(const std::vector<ImageRecord>& records,
                                  const std::vector<std::string>& classes, Size canvas);

// K-means with 1 - IoU as the distance, after Redmon and Farhadi (2017). The smallest comes first.
std::vector<BoxSize> find_anchors(const std::vector<BoxSize>& boxes, int64_t count);

// The place of the anchor that overlaps it most.
size_t best_anchor(const BoxSize& box, const std::vector<BoxSize>& anchors);
double mean_iou(const std::vector<BoxSize>& boxes, const std::vector<BoxSize>& anchors);

// As in Darknet: "10,13, 16,30".
std::string anchors_text(const std::vector<BoxSize>& anchors);
std::vector<BoxSize> parse_anchors(const std::vector<std::string>& numbers);

}  // namespace recipes::detect
