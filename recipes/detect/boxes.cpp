#include "detect/boxes.h"

namespace recipes::detect {

Box Box::intersect(const Box& other) const {
  return {std::max(left, other.left), std::max(top, other.top), std::min(right, other.right),
          std::min(bottom, other.bottom)};
}

double iou(const Box& a, const Box& b) {
  const double shared = a.intersect(b).area();
  return shared > 0 ? shared / (a.area() + b.area() - shared) : 0;
}

std::vector<Detection> non_max_suppression(std::vector<Detection> detections, double nms_iou) {
  std::ranges::stable_sort(detections, std::greater(), &Detection::score);
  std::vector<Detection> kept;
  for (const Detection& next : detections) {
    const auto suppresses = [&](const Detection& better) {
      return iou(better.box, next.box) > nms_iou && better.name == next.name;
    };
    if (std::ranges::none_of(kept, suppresses)) kept.push_back(next);
  }
  return kept;
}

}  // namespace recipes::detect
