#pragma once

#include "detect/folder.h"

namespace recipes::detect {

struct Precision {
  int64_t objects = 0;  // that are not difficult
  double average = 0;
};

// As Pascal VOC's kit measures one class: the area under the curve of precision over recall, or, as
// in 2007, the mean of eleven points on it. `found` has the detections of each scene.
Precision average_precision(const std::string& name, const std::vector<Scene>& scenes,
                            const std::vector<std::vector<Detection>>& found, double least_iou,
                            bool at_eleven_points);

}  // namespace recipes::detect
