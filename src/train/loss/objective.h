#pragma once

#include "train/loss/head.h"
#include "train/loss/user_metric.h"

namespace abreast::engine {

// What some samples are scored against. Each list is by head.
struct Targets {
  Tensors labels;
  Tensors weights;               // undefined for none
  std::vector<double> divisors;  // of the whole batch, if any varies
  Tensors all_labels;            // the whole batch's, if the executor has asked for them
};

// A score, as it is read from an objective's sums.
struct Metric {
  std::string name;
  bool is_better_higher = false;
  std::function<double(std::span<const double> sums)> read;
  std::optional<int64_t> presence;  // if a step may have no such score: the sum that is then 0
};

// The losses and metrics of a graph's outputs, and its regularizers' penalties.
class Objective {
 public:
  // The graph's outputs become the heads', then their masks, and then the penalties.
  Objective(Graph& graph, const std::vector<HeadSpec>& heads,
            const std::vector<ValueId>& penalties);

  // The first score is the loss. The heads have only metrics, and go with the first outputs.
  Objective(Graph& graph, const std::vector<HeadSpec>& heads, std::vector<UserMetric> user_metrics,
            Tensors example_labels, c10::Device device);

  // The scores that a model's own step reports. Each has two sums: its latest value, and 1.
  Objective(std::vector<Metric> reported, Tensors example_labels);

  bool is_reported() const { return is_reported_; }
  bool has_user_loss() const { return !user_metrics_.empty() || is_reported_; }
  // A sample or more of each, on the host.
  const Tensors& example_labels() const { return example_labels_; }
  Targets made_up_targets(int64_t samples, int64_t batch_size, c10::Device device) const;
  // What a loss that is measured share by share is divided by is known only once all its parts have
  // gone backward. This is the factor that the gradients then need, from the whole batch's sums.
  bool needs_correction() const {
    return !user_metrics_.empty() && user_metrics_.front().is_by_share;
  }
  at::Tensor correction(const at::Tensor& sums, int64_t batch_size) const;

  static constexpr std::string_view kGradientNorm = "gradient_norm";
  // Adds a score of that name, which is the mean over the steps.
  void show_gradient_norm();
  bool shows_gradient_norm() const { return norm_place_.has_value(); }
  void set_gradient_norm(const at::Tensor& sums, const at::Tensor& norm) const;

  const std::vector<Head>& heads() const { return heads_; }
  Head& head(size_t index) { return heads_[index]; }
  // "loss" comes first.
  const std::vector<Metric>& metrics() const { return metrics_; }
  int64_t sum_count() const { return sum_count_; }
  // The sums that do not add up over the steps. A step goes on from them, and gives new ones.
  const std::vector<Range>& states() const { return states_; }

  // A batch's first part goes backward before its last has gone forward, so what the loss is
  // divided by must be found from the data, on the host. The inputs are needed only for masks.
  bool has_varying_divisors() const;
  bool has_masks() const;
  std::vector<double> count_divisors(const Tensors& inputs, const Targets& targets) const;

  struct Score {
    at::Tensor sums;    // float64
    Tensors gradients;  // of the whole batch's loss, for each of the graph's outputs; training only
    ParameterTensors parameter_gradients;  // this rank's terms, for those that the loss reads
  };
  // Scores the samples at the step's positions.
  Score score(const Step& step, const Tensors& outputs, const Targets& targets) const;
  void add_weight_penalty(const at::Tensor& sums, const at::Tensor& penalty,
                          int64_t batch_size) const;

 private:
  void add_metrics();
  LossTraits find_traits(const Graph& graph, c10::Device device);
  void find_mask_makers(const Graph& graph);

  std::vector<Head> heads_;
  std::vector<UserMetric> user_metrics_;
  Tensors example_labels_;
  size_t penalties_ = 0;
  bool is_penalized_ = false;  // then the penalties and the samples are two sums, after the heads'
  std::optional<int64_t> norm_place_;  // of the last two
  std::vector<Metric> metrics_;
  int64_t sum_count_ = 0;
  std::vector<Range> states_;
  bool is_reported_ = false;
  std::vector<ValueId> inputs_;
  std::vector<Node> mask_makers_;
};

}  // namespace abreast::engine
