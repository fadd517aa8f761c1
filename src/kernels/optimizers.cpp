#include "kernels/optimizers.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/optimizers.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector all(float value) {
  return hn::Set(Floats{}, value);
}

HWY_INLINE Vector take_gradient(const Update& update, int64_t i) {
  const Vector gradient = hn::LoadU(Floats{}, update.gradients + i);
  hn::StoreU(all(0), Floats{}, update.gradients + i);
  return gradient;
}

HWY_INLINE void descend(const Update& update, int64_t i, Vector distance) {
  const Vector weight = hn::LoadU(Floats{}, update.weights + i);
  const Vector decayed = hn::NegMulAdd(weight, all(update.decay), weight);
  hn::StoreU(hn::Sub(decayed, distance), Floats{}, update.weights + i);
}

// slot += (value - slot) * rate
HWY_INLINE Vector move_average(float* slot, Vector value, float rate) {
  const Vector old = hn::LoadU(Floats{}, slot);
  const Vector moved = hn::MulAdd(hn::Sub(value, old), all(rate), old);
  hn::StoreU(moved, Floats{}, slot);
  return moved;
}

// slot = slot * momentum + value
HWY_INLINE Vector gather_speed(float* slot, Vector value, float momentum) {
  const Vector speed = hn::MulAdd(hn::LoadU(Floats{}, slot), all(momentum), value);
  hn::StoreU(speed, Floats{}, slot);
  return speed;
}

// The arguments are copies, so that the compiler knows that no store can change them.
void sgd_loop(const Update update, const SgdStep step) {
  for (int64_t i = 0; i < update.size; i += kLanes) {
    Vector change = hn::Mul(take_gradient(update, i), all(-update.rate));
    if (step.velocity != nullptr) {
      const Vector velocity = gather_speed(step.velocity + i, change, step.momentum);
      change = step.nesterov ? hn::MulAdd(velocity, all(step.momentum), change) : velocity;
    }
    descend(update, i, hn::Neg(change));
  }
}

void adam_loop(const Update update, const AdamStep step) {
  for (int64_t i = 0; i < update.size; i += kLanes) {
    const Vector gradient = take_gradient(update, i);
    const Vector mean = move_average(step.mean + i, gradient, step.mean_rate);
    Vector square = move_average(step.square + i, hn::Mul(gradient, gradient), step.square_rate);
    if (step.largest_square != nullptr) {
      square = hn::Max(square, hn::LoadU(Floats{}, step.largest_square + i));
      hn::StoreU(square, Floats{}, step.largest_square + i);
    }
    const Vector scale = hn::Add(hn::Sqrt(square), all(step.epsilon));
    descend(update, i, hn::Div(hn::Mul(mean, all(update.rate)), scale));
  }
}

void rmsprop_loop(const Update update, const RmspropStep step) {
  for (int64_t i = 0; i < update.size; i += kLanes) {
    const Vector gradient = take_gradient(update, i);
    Vector square = move_average(step.square + i, hn::Mul(gradient, gradient), step.square_rate);
    if (step.mean != nullptr) {
      const Vector mean = move_average(step.mean + i, gradient, step.square_rate);
      square = hn::NegMulAdd(mean, mean, square);
    }
    const Vector scale = hn::Sqrt(hn::Add(square, all(step.epsilon)));
    Vector distance = hn::Div(hn::Mul(gradient, all(update.rate)), scale);
    if (step.velocity != nullptr) {
      distance = gather_speed(step.velocity + i, distance, step.momentum);
    }
    descend(update, i, distance);
  }
}

}  // namespace
}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::engine::kernels {

HWY_EXPORT(sgd_loop);
HWY_EXPORT(adam_loop);
HWY_EXPORT(rmsprop_loop);

void sgd(const Update& update, const SgdStep& step) {
  HWY_DYNAMIC_DISPATCH(sgd_loop)(update, step);
}

void adam(const Update& update, const AdamStep& step) {
  HWY_DYNAMIC_DISPATCH(adam_loop)(update, step);
}

void rmsprop(const Update& update, const RmspropStep& step) {
  HWY_DYNAMIC_DISPATCH(rmsprop_loop)(update, step);
}

}  // namespace abreast::engine::kernels
#endif
