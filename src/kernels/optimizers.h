#pragma once

// Optimizer steps in Keras' arithmetic, each one pass over memory. A step also clears the
// gradients, which it has just brought into cache.

#include <cstdint>

namespace abreast::engine::kernels {

struct Update {
  int64_t size = 0;  // a multiple of kColumnMultiple
  float* weights = nullptr;
  float* gradients = nullptr;
  float rate = 0;
  float decay = 0;  // the fraction of each weight to take off first
};

// In these, a null slot turns off the feature that needs it.
struct SgdStep {
  float momentum = 0;
  bool nesterov = false;
  float* velocity = nullptr;
};

struct AdamStep {         // Update::rate includes the bias correction
  float mean_rate = 0;    // 1 - beta_1
  float square_rate = 0;  // 1 - beta_2
  float epsilon = 0;
  float* mean = nullptr;
  float* square = nullptr;
  float* largest_square = nullptr;
};

struct RmspropStep {
  float square_rate = 0;  // 1 - rho
  float momentum = 0;
  float epsilon = 0;
  float* square = nullptr;
  float* velocity = nullptr;
  float* mean = nullptr;
};

void sgd(const Update& update, const SgdStep& step);
void adam(const Update& update, const AdamStep& step);
void rmsprop(const Update& update, const RmspropStep& step);

}  // namespace abreast::engine::kernels
