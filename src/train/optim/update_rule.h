#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/shape.h"
#include "core/graph/settings.h"

namespace abreast::engine {

// One step on one flat run of weights, or on one parameter.
struct Update {
  at::Tensor weights;
  at::Tensor gradients;           // which the CPU's kernel leaves at zero
  std::vector<at::Tensor> slots;  // the rule's state, in Keras' order
  int64_t iteration = 0;          // counts from 1
  double rate = 0;
  double decay = 0;  // the fraction of each weight to take off first
  // If the rule takes whole parameters, the tensors are one of those, in its shape.
  std::string_view name;
  bool decays = true;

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
  virtual void clear(int /*slot*/, const at::Tensor& state, const at::Tensor& /*weights*/) const {
    state.zero_();
  }
  // If so, a plan must not shard or split any of them.
  virtual bool takes_whole_parameters() const { return false; }
  // Whether the slot is in use for such a parameter, and so is stored.
  virtual bool uses(int /*slot*/, std::string_view /*name*/, size_t /*rank*/) const { return true; }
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
