#pragma once

#include "detect/folder.h"

namespace recipes::detect {

// A box's size on the network's canvas.
struct Extent {
  double width = 0;
  double height = 0;

  double area() const { return width * height; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Extent, width, height)

// The objects of these classes, letterboxed.
std::vector<Extent> extents_in(const std::vector<Scene>& scenes,
                               const std::vector<std::string>& classes, Size canvas);

// K-means with 1 - IoU as the distance, after Redmon and Farhadi (2017). The smallest comes first.
std::vector<Extent> find_anchors(const std::vector<Extent>& boxes, int64_t count);

// The place of the anchor that overlaps it most.
size_t best_anchor(const Extent& box, const std::vector<Extent>& anchors);
double mean_iou(const std::vector<Extent>& boxes, const std::vector<Extent>& anchors);

// As in Darknet: "10,13, 16,30".
std::string anchors_text(const std::vector<Extent>& anchors);
std::vector<Extent> parse_anchors(const std::vector<std::string>& numbers);

}  // namespace recipes::detect
