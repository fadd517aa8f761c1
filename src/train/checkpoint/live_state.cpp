#include "train/checkpoint/live_state.h"

#include <algorithm>

namespace abreast::engine {
namespace {

// What a core copies in a thousandth of a step. A GPU has no memory to spare for more than the
// least.
int64_t copy_budget(double step_seconds, c10::Device device) {
  constexpr double kBytesPerSecond = 5e9;
  constexpr int64_t kLeast = 128 << 10;
  const int64_t most = device.is_cpu() ? 16 << 20 : kLeast;
  return std::clamp<int64_t>(std::llround(step_seconds / 1000 * kBytesPerSecond), kLeast, most);
}

}  // namespace

LiveState::LiveState(const ModelPart& model, const Optimizer& optimizer, const BestWeights* best,
                     const ObjectState& objects, bool has_user_code)
    : model_(model), optimizer_(optimizer), best_(best), objects_(objects) {
  constexpr size_t kSmallBuffer = 64 << 10;
  const std::vector<Parameter>& parameters = model.graph().parameters;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    const at::Tensor& value = model.store().value(id);
    if (!value.defined()) continue;
    const bool moves = parameters[id].is_buffer ? value.nbytes() <= kSmallBuffer
                                                : parameters[id].role == Parameter::Role::statistic;
    // Built-in layers change nothing else before the update.
    if (moves || has_user_code)
      weights_.push_back({value, moves ? TensorLog::Care::copy : TensorLog::Care::sample});
    if (!moves) largest_weight_ = std::max(largest_weight_, value.nbytes());
  }
  model.worker().rescuer = this;
}

void LiveState::mark(StepMark summary, double step_seconds) {
  mark_.reset();
  std::vector<TensorLog::Item> items = weights_;
  if (objects_.rewinder.record) objects_.rewinder.record(items);
  log_.record(std::move(items), copy_budget(step_seconds, model_.worker().device));
  mark_ = {std::move(summary), epochs_.size(), callbacks_};
}

// The log has a user's optimizer among the objects, and nothing of a built-in one.
void LiveState::before_update() {
  if (!objects_.rewinder.record || !optimizer_.spec().user || !log_.has_copied(largest_weight_))
    forget();
}

void LiveState::set_callbacks(std::string state) {
  callbacks_ = std::make_shared<const std::string>(std::move(state));
}

std::optional<StepMark> LiveState::offer() const {
  if (!mark_) return std::nullopt;
  StepMark summary = mark_->summary;
  summary.epochs.assign(epochs_.begin(), epochs_.begin() + mark_->epochs);
  return summary;
}

void LiveState::rescue(int descriptor) {
  if (!log_.roll_back()) throw Error(Failure::user, "the step had already changed a large tensor");
  if (objects_.rewinder.rewind) objects_.rewinder.rewind();
  ByteTensors others;
  if (objects_.save) others[kObjectsTensor] = objects_.save();
  if (mark_->callbacks) others[kCallbacksTensor] = *mark_->callbacks;
  save_replica(model_, optimizer_, best_, others, descriptor);
}

}  // namespace abreast::engine
