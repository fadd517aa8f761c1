#include "detect/average_precision.h"

#include <numeric>
#include <set>

namespace recipes::detect {
namespace {

const Object* nearest(const Detection& detection, const ImageRecord& record, double min_iou) {
  const auto overlap = [&](const Object& object) {
    return object.name == detection.name ? iou(object.box, detection.box) : -1;
  };
  const auto best = std::ranges::max_element(record.objects, {}, overlap);
  return best != record.objects.end() && overlap(*best) >= min_iou ? &*best : nullptr;
}

}  // namespace

AveragePrecision average_precision(const std::string& name, const std::vector<ImageRecord>& records,
                                   const std::vector<std::vector<Detection>>& found, double min_iou,
                                   bool at_eleven_points) {
  int64_t objects = 0;
  // Each entry is a detection's score and the object that it matched, or null if there is none.
  std::vector<std::pair<double, const Object*>> matches;
  for (size_t i = 0; i < records.size(); ++i) {
    objects += std::ranges::count_if(
        records[i].objects, [&](const Object& o) { return o.name == name && !o.is_difficult; });
    for (const Detection& detection : found[i]) {
      if (detection.name == name)
        matches.emplace_back(detection.score, nearest(detection, records[i], min_iou));
    }
  }
  if (objects == 0) return {};
  std::ranges::stable_sort(matches, std::greater(), [](const auto& match) { return match.first; });

  // Entry i is the precision when i + 1 objects have been found. Each entry is then replaced by the
  // maximum from there on, which gives the interpolated precision.
  std::vector<double> precisions(objects);
  std::set<const Object*> hit;
  double judged = 0;
  for (const auto& [score, object] : matches) {
    if (object != nullptr && object->is_difficult) continue;
    ++judged;
    if (object != nullptr && hit.insert(object).second)
      precisions[hit.size() - 1] = static_cast<double>(hit.size()) / judged;
  }
  std::partial_sum(precisions.rbegin(), precisions.rend(), precisions.rbegin(), std::ranges::max);

  if (!at_eleven_points)
    return {objects,
            std::reduce(precisions.begin(), precisions.end()) / static_cast<double>(objects)};
  double sum = 0;
  for (int64_t tenths = 0; tenths <= 10; ++tenths)
    sum += precisions[std::max<int64_t>(1, (tenths * objects + 9) / 10) - 1];
  return {objects, sum / 11};
}

}  // namespace recipes::detect
