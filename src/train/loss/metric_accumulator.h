#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "core/job/messages.h"
#include "train/loss/objective.h"

namespace abreast::engine {

// Adds up the steps' sums and counts on the host. An accelerator's are copied in the background and
// read a few steps late, so that the host never waits for the step that it has just queued.
class MetricAccumulator {
 public:
  // `totals` are those of earlier steps, if there were any.
  explicit MetricAccumulator(const Objective& objective, std::vector<double> totals = {});
  MetricAccumulator() = default;  // of nothing

  // Takes one step's tensor of the objective's sums and then the two requests, summed over the
  // workers.
  void add(int64_t step, const at::Tensor& sums_and_counts);
  // Waits for the steps that are still on their way.
  void sync();

  // Over the steps read so far.
  Scores scores() const;
  const std::vector<double>& totals() const { return totals_; }
  Requests take_requests() { return std::exchange(requests_, {}); }
  // The first whose loss was not finite.
  std::optional<int64_t> bad_step() const { return bad_step_; }

 private:
  struct Reading {
    int64_t step;
    at::Tensor host;
    std::optional<c10::Event> copied;
  };

  void read_all_but(size_t count);

  std::vector<Metric> metrics_;
  std::vector<double> totals_;
  std::deque<Reading> readings_;
  std::optional<int64_t> bad_step_;
  Requests requests_;
};

}  // namespace abreast::engine
