#pragma once

#include "detect/dataset.h"

namespace recipes::detect {

struct AveragePrecision {
  int64_t objects = 0;  // that are not difficult
  double average = 0;
};

// As Pascal VOC's kit measures one class: the area under the curve of precision over recall, or, as
// in 2007, the mean of eleven points on it. `found` has the detections of each scene.
AveragePrecision average_precision(const std::string& name, const std::vector<ImageRecord>& records,
                                   const std::vector<std::vector<Detection>>& found, double min_iou,
                                   bool at_eleven_points);

}  // namespace recipes::detect
