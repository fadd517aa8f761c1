#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/data/array.h"
#include "train/data/source.h"

namespace abreast::engine {

// A series as the model takes it.
struct Feed {
  Series series;
  Shape shape;                       // of a sample
  std::map<float, int64_t> classes;  // by label, if the labels are not the classes' numbers
  bool is_one_hot = false;
  at::ScalarType type = at::kFloat;

  void read(int64_t sample, float* out) const;
};

// A data set in files.
struct Dataset {
  std::vector<Feed> inputs;
  std::vector<Feed> labels;                  // by head
  std::vector<std::optional<Feed>> weights;  // the same
  Samples samples;
};

Source source_of(Dataset data);

}  // namespace abreast::engine
