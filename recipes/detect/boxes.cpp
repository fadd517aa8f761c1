#include "detect/boxes.h"

namespace recipes::detect {

Box Box::within(const Box& other) const {
  return {std::max(left, other.left), std::max(top, other.top), std::min(right, other.right),
          std::min(bottom, other.bottom)};
}

double iou(const Box& a, const Box& b) {
  const double shared = a.within(b).area();
  return shared > 0 ? shared / (a.area() + b.area() - shared) : 0;
}

std::vector<Detection> suppress_overlaps(std::vector<Detection> detections, double most_iou) {
  std::ranges::stable_sort(detections, std::greater(), &Detection::score);
  std::vector<Detection> kept;
  for (const Detection& next : detections) {
    const auto hides = [&](const Detection& better) {
      return iou(better.box, next.box) > most_iou && better.name == next.name;
    };
    if (std::ranges::none_of(kept, hides)) kept.push_back(next);
  }
  return kept;
}

}  // namespace recipes::detect
