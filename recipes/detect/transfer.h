#pragma once

#include "detect/darknet.h"

namespace recipes::detect {

// Another model's weights, under our names.
struct Donor {
  // Darknet's, Keras' (keras-yolo3's and ImageAI's, say), or our own.
  Donor(const Path& path, const std::string& preset);

  // Its heads go only with the same classes, or as many if it does not name them.
  bool suits(const Design& design) const;

  std::string name;
  Arrays arrays;
  std::optional<Design> known;
};

// The donor's, if there is one. Heads that it cannot give begin by seeing next to no objects.
Arrays first_weights(const Design& design, const std::optional<Donor>& donor);

}  // namespace recipes::detect
