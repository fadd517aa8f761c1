#include "runtime/executor/step_capturer.h"

#include "base/text.h"
#include "runtime/device/transfers.h"

namespace abreast::engine {
namespace {

// By then the libraries have chosen their kernels, and made whatever they keep.
constexpr int kSteadySteps = 3;
// A GPU that takes hardly longer than the host has been waiting for each launch.
constexpr double kMostLag = 1.2;

}  // namespace

CapturedStep* StepCapturer::begin(const Step& step, const ValueMap& inputs) {
  if (has_given_up_) return nullptr;
  Form form{step.positions.begin, step.positions.end, step.batch_size, step.length};
  for (const auto& [value, tensor] : inputs) {
    form.insert(form.end(), tensor.sizes().begin(), tensor.sizes().end());
    form.push_back(static_cast<int64_t>(tensor.scalar_type()));
  }
  if (std::exchange(latest_, form) != form) {
    bound_steps_ = 0;
    timing_.reset();
  }
  read_timing();
  if (bound_steps_ == kSteadySteps) capture(step, inputs);
  if (captured_ && captured_form_ == form) return &*captured_;
  if (!timing_)
    timing_.emplace(Timing{Clock::now(), record_event(stage_.store.options().device())});
  return nullptr;
}

void StepCapturer::end_eager() {
  if (!timing_ || timing_->end) return;
  timing_->end = record_event(stage_.store.options().device());
  timing_->host_milliseconds =
      std::chrono::duration<double, std::milli>(Clock::now() - timing_->host_start).count();
}

// It never waits. The steps go untimed until the GPU has got that far.
void StepCapturer::read_timing() {
  if (!timing_ || !timing_->end || !timing_->end->query()) return;
  const bool is_bound =
      timing_->start.elapsedTime(*timing_->end) <= kMostLag * timing_->host_milliseconds;
  bound_steps_ = is_bound ? bound_steps_ + 1 : 0;
  timing_.reset();
}

void StepCapturer::capture(const Step& step, const ValueMap& inputs) try {
  bound_steps_ = 0;
  has_given_up_ = !has_room_for_graph(stage_.store.options().device());
  captured_.reset();
  if (has_given_up_) return;
  captured_.emplace(stage_, step, inputs);
  captured_form_ = latest_;
} catch (const std::exception& error) {
  has_given_up_ = true;
  warn_("the step runs without a CUDA graph, and so with more launches: " +
        split(error.what(), '\n').front());
}

}  // namespace abreast::engine
