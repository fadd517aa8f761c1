#pragma once

#include "train/layers/assembly.h"
#include "train/layers/constant.h"
#include "train/loss/metrics.h"

namespace abreast::engine {

// One output of a model, and how it is to be scored.
struct HeadSpec {
  std::string name;  // empty if the model has one output
  MaskedValue output;
  std::optional<Settings> loss;
  double loss_weight = 1;
  std::vector<Settings> metrics;
  std::vector<Settings> weighted_metrics;
  std::optional<Shape> label_shape;  // of one sample, if it is known
  bool gives_logits = false;         // as modules do, where a Keras model would give probabilities
  UserCriteria user_criteria;
  StatefulMetrics stateful_metrics;
};

// What a head is given of some samples. The last two may be undefined.
struct HeadTargets {
  at::Tensor labels;
  at::Tensor weights;  // for each sample, or each position
  at::Tensor mask;
};

// Its sums are the loss's sum and count, if it has a loss, and then each metric's.
class Head {
 public:
  // If the output ends in the activation that a cross-entropy would undo, this takes that out of
  // the graph.
  Head(Graph& graph, const HeadSpec& spec);

  const std::string& name() const { return name_; }
  const MaskedValue& output() const { return output_; }
  const std::optional<Loss>& loss() const { return loss_; }
  // Whether its loss or any of its metrics must be run as a user's code is, on the whole batch.
  bool has_user_code() const;
  bool has_stateful_metric() const;
  double loss_weight() const { return loss_weight_; }
  // Each with whether it takes the samples' weights.
  const std::vector<std::pair<MetricRule, bool>>& metrics() const { return metrics_; }

  Shape label_shape() const { return shape_for(labels_); }
  // How many classes the labels tell apart, or 0 if they are no classes.
  int64_t classes() const;
  bool takes_one_hot() const { return labels_ == Labels::probabilities && shape_.back() > 1; }
  // These throw if the data does not suit. `source` names it.
  void check_label_shape(const Shape& shape, const std::string& source) const;
  void check_labels(std::span<const float> labels, int64_t sample, const std::string& source) const;
  Shape fit_weights(const Shape& shape, const std::string& source) const;

  // One for each class. They count in training only.
  void set_class_weights(const std::vector<double>& weights);

  // Whether the loss's divisor depends on the data, and not only on the batch's size. If so,
  // count() of the whole batch gives it.
  bool has_varying_divisor() const;
  double count(const HeadTargets& targets) const;

  // Adds to `sums`, which has all that come before its own. In training it returns the gradient of
  // the whole batch's loss.
  at::Tensor score(const Step& step, const at::Tensor& output, const HeadTargets& targets,
                   double divisor, Tensors& sums) const;

 private:
  struct Weighting {
    at::Tensor counted;  // 1 for each position that counts; undefined if all do
    at::Tensor weights;  // the same, times their weights
  };
  Weighting weigh(const HeadTargets& targets, bool training, std::optional<int64_t> ignored) const;
  at::Tensor count(const Weighting& weighting) const;
  Shape shape_for(Labels labels) const;
  Shape positions() const { return shape_for(Labels::classes); }

  std::string name_;
  MaskedValue output_;
  Shape shape_;  // of a sample's output, with at least one axis
  Shape user_label_shape_;
  std::optional<Loss> loss_;
  double loss_weight_;
  std::vector<std::pair<MetricRule, bool>> metrics_;
  Labels labels_ = Labels::any;
  std::optional<Activation> link_;
  std::optional<Constant> class_weights_;
};

}  // namespace abreast::engine
