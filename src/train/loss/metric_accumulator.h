#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "core/job/messages.h"
#include "runtime/device/transfers.h"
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
  // Takes the whole batch's loss in a program that makes its own update. That may skip a loss that
  // is not finite, so such a one is left out, and take_bad_loss() tells of it.
  void add_loss(int64_t step, const at::Tensor& value, const at::Tensor& count, int64_t samples);
  bool take_bad_loss() { return std::exchange(has_bad_loss_, false); }
  bool has_all_arrived() const {
    return readings_.empty() || readings_.back().values.has_arrived();
  }
  // Waits for the steps that are still on their way.
  void sync();

  // What the next step's scores go on from. Unless that is nothing, this waits as sync() does.
  std::span<const double> states();

  // Over the steps read so far.
  Scores scores() const;
  const std::vector<double>& totals() const { return totals_; }
  Requests take_requests() { return std::exchange(requests_, {}); }
  // The first whose loss was not finite.
  std::optional<int64_t> bad_step() const { return bad_step_; }

 private:
  struct Reading {
    int64_t step;
    Download values;
    std::optional<int64_t> samples;  // for a program's loss
  };

  void push(Reading reading, bool is_late);
  void read_through(int64_t step);
  void read_sums(const Reading& reading);
  void read_loss(const Reading& reading);

  std::vector<Metric> metrics_;
  std::vector<double> totals_;
  std::vector<Range> states_;  // among those, where a step's sums take the place of the last ones
  std::deque<Reading> readings_;
  std::optional<int64_t> bad_step_;
  bool has_bad_loss_ = false;
  Requests requests_;
};

}  // namespace abreast::engine
