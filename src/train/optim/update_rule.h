#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/shape.h"
#include "core/graph/settings.h"

namespace abreast::engine {

// One step on one flat run of weights.
struct Update {
  at::Tensor weights;
  at::Tensor gradients;           // which the CPU's kernel leaves at zero
  std::vector<at::Tensor> slots;  // the rule's state, in Keras' order
  int64_t iteration = 0;          // counts from 1
  double rate = 0;
  double decay = 0;  // the fraction of each weight to take off first

  Update part(Range elements) const;
};

// What a moving average that began at zero has gathered, with beta rounded as Keras rounds it.
double unbiased(double beta, int64_t iteration);

// An optimizer's arithmetic, which is Keras'.
class UpdateRule {
 public:
  UpdateRule() = default;
  UpdateRule(const UpdateRule&) = delete;
  UpdateRule& operator=(const UpdateRule&) = delete;
  virtual ~UpdateRule() = default;

  virtual int slot_count() const = 0;
  virtual double first_value(int /*slot*/) const { return 0; }
  // A number that follows from the count of steps, and that Keras stores after the slots.
  virtual std::optional<float> stored_number(int64_t /*iterations*/) const { return std::nullopt; }
  // Our own kernel, in one pass, for float32.
  virtual void apply_on_cpu(const Update& update) const = 0;
  // LibTorch's fused kernels, where it has them.
  virtual void apply_with_libtorch(const Update& update) const = 0;
};

std::shared_ptr<const UpdateRule> make_sgd(Settings& settings);
std::shared_ptr<const UpdateRule> make_adam(Settings& settings);
std::shared_ptr<const UpdateRule> make_rmsprop(Settings& settings);

}  // namespace abreast::engine
