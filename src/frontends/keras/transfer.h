#pragma once

#include "frontends/keras/layouts.h"

namespace abreast::engine::keras {

struct Transfer {
  WeightSources sources;
  std::string summary;
  std::vector<std::string> warnings;  // of what was left out, on either side
};

// Finds the weights that another model's file has for this one. A layer gets all its weights or
// none. Layers go by name or by position, whichever matches more. Throws if nothing does.
Transfer match_weights(const Archive& pretrained, const StoredArchitecture& architecture);

}  // namespace abreast::engine::keras
