#pragma once

#include "core/data/array.h"

namespace abreast::engine {

struct Split {
  Samples kept;
  Samples held_out;
  bool is_by_class = false;
};

// Holds out the last fraction of each file of `inputs`, as Keras does of one. Of a file that is
// sorted by class that would be whole classes, so there it is the last fraction of each class.
Split hold_out(double fraction, const SeriesSource& inputs, const SeriesSource* labels);

}  // namespace abreast::engine
