#pragma once

#include "detect/dataset.h"

namespace recipes::detect {

struct AveragePrecision {
  // This does not count objects that are marked as difficult.
  int64_t objects = 0;
  double average = 0;
};

// Computes one class's average precision as Pascal VOC's development kit does. That is the area
// under the precision-recall curve, or in VOC 2007 the mean of eleven points on it. `found` holds
// the detections for each image.
AveragePrecision average_precision(const std::string& name, const std::vector<ImageRecord>& records,
                                   const std::vector<std::vector<Detection>>& found, double min_iou,
                                   bool at_eleven_points);

}  // namespace recipes::detect
