#pragma once

#include <c10/core/Event.h>

#include <chrono>

#include "runtime/executor/captured_step.h"

namespace abreast::engine {

// Watches a GPU's training steps, and captures one when several in a row have been alike and bound
// by their launches.
class StepCapturer {
 public:
  // `warn` is told why a step could not be captured. No other is tried after that.
  StepCapturer(const StageContext& stage, std::function<void(const std::string&)> warn)
      : stage_(stage), warn_(std::move(warn)) {}

  // Returns what replays this step, or null if the caller is to run it and then call end_eager().
  CapturedStep* begin(const Step& step, const ValueMap& inputs);
  void end_eager();

 private:
  using Clock = std::chrono::steady_clock;
  using Form = std::vector<int64_t>;  // all that a step's kernels depend on

  // One eager step, on the host and on the GPU.
  struct Timing {
    Clock::time_point host_start;
    c10::Event start;
    std::optional<c10::Event> end;
    double host_milliseconds = 0;
  };

  void read_timing();
  void capture(const Step& step, const ValueMap& inputs);

  const StageContext& stage_;
  std::function<void(const std::string&)> warn_;
  Form latest_;
  int bound_steps_ = 0;  // of that form
  std::optional<Timing> timing_;
  Form captured_form_;
  std::optional<CapturedStep> captured_;
  bool has_given_up_ = false;
};

}  // namespace abreast::engine
