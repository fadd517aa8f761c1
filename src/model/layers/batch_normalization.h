#pragma once

#include <memory>

#include "model/operation.h"

namespace abreast {

// A tensor is viewed as (outer, channels, inner).
struct BatchNormOptions {
  int64_t channels = 0;
  int64_t inner = 1;
  double momentum = 0;  // the part of the averages that is kept
  double epsilon = 0;
  bool scale = true;
  bool center = true;
  bool frozen = false;             // uses the moving statistics even in training
  bool averages_unbiased = false;  // as PyTorch does, and Keras does not
};

std::shared_ptr<Operation> make_batch_normalization(const BatchNormOptions& options);

}  // namespace abreast
