#include "train/loss/head.h"

#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

namespace abreast::engine {
namespace {

std::optional<Activation> remove_final(Graph& graph, ValueId output, std::string_view name) {
  const auto node = std::ranges::find(graph.nodes, std::vector{output}, &Node::outputs);
  if (name.empty() || node == graph.nodes.end() || graph.use_counts()[output] > 1)
    return std::nullopt;
  const auto* last = dynamic_cast<const ActivationNode*>(node->operation.get());
  if (last == nullptr || last->activation().name != name) return std::nullopt;
  Activation removed = last->activation();
  node->operation = std::make_shared<Identity>();
  node->recipe.clear();
  return removed;
}

std::optional<Activation> named_link(std::string_view name) {
  if (name.empty()) return std::nullopt;
  Settings none = Settings::parse(R"("link")", "loss");
  return read_activation(none, "activation", std::string(name));
}

// If there is no built-in loss to say which activation applies, the metrics that compare with a
// threshold decide.
std::string_view link_of_metrics(const HeadSpec& spec, const Shape& output) {
  for (const Settings& metric : spec.metrics) {
    const std::string kind = metric.kind();
    if (kind.starts_with("acc") && output.back() == 1) return "sigmoid";
    for (const char* start : {"binary", "auc", "precision", "recall", "true", "false"}) {
      if (kind.starts_with(start)) return "sigmoid";
    }
    if (kind.ends_with("categoricalcrossentropy")) return "softmax";
  }
  return "";
}

Shape without_last_one(Shape shape) {
  if (!shape.empty() && shape.back() == 1) shape.pop_back();
  return shape;
}

at::Tensor times(const at::Tensor& a, const at::Tensor& b) {
  if (!b.defined()) return a;
  return a.defined() ? a.mul(b) : b;
}

// That of the metric whose sums would follow these.
std::span<const double> state_after(const Tensors& sums, const Step& step, int64_t size) {
  if (step.states.empty()) return {};
  int64_t place = 0;
  for (const at::Tensor& earlier : sums) place += earlier.numel();
  return step.states.subspan(place, size);
}

}  // namespace

Head::Head(Graph& graph, const HeadSpec& spec)
    : name_(spec.name),
      output_(spec.output),
      shape_(graph.values[output_.value]),
      loss_weight_(spec.loss_weight) {
  if (shape_.empty()) shape_ = {1};
  user_label_shape_ = spec.label_shape.value_or(shape_);
  if (output_.mask && graph.values[*output_.mask] != positions()) {
    throw bad_input("an output has the shape {}, and a mask of shape {}", format_shape(shape_),
                    format_shape(graph.values[*output_.mask]));
  }
  if (spec.loss) {
    loss_ = read_loss(*spec.loss, spec.user_criteria);
    labels_ = loss_->criterion.labels;
    link_ = remove_final(graph, output_.value, loss_->criterion.link);
  }
  for (const bool is_weighted : {false, true}) {
    for (const Settings& metric : is_weighted ? spec.weighted_metrics : spec.metrics) {
      std::optional<MetricRule> rule;
      if (spec.stateful_metrics) rule = spec.stateful_metrics(metric);
      const Shape labels = spec.label_shape.value_or(label_shape());
      metrics_.emplace_back(rule ? *rule : read_metric(metric, shape_, labels, spec.user_criteria),
                            is_weighted);
    }
  }
  if (!loss_) labels_ = metrics_.front().first.labels;
  if (spec.gives_logits)
    link_ = named_link(loss_ ? loss_->criterion.link : link_of_metrics(spec, shape_));
}

Shape Head::shape_for(Labels labels) const {
  if (labels == Labels::own) return user_label_shape_;
  const bool are_classes = labels == Labels::classes || labels == Labels::any_classes;
  return {shape_.begin(), shape_.end() - (are_classes ? 1 : 0)};
}

int64_t Head::classes() const {
  return labels_ == Labels::any || labels_ == Labels::own ? 0 : std::max<int64_t>(2, shape_.back());
}

void Head::check_label_shape(const Shape& shape, const std::string& source) const {
  const auto check = [&](const std::string& name, Labels labels, bool is_softmax) {
    const Shape expected = shape_for(labels);
    if (shape == expected || without_last_one(shape) == expected ||
        shape == without_last_one(expected))
      return;
    throw bad_input("{} has labels of shape {}, but {} needs {} for the model's output {}", source,
                    format_shape(shape), name, format_shape(expected), format_shape(shape_))
        .with_hint(is_softmax
                       ? "class numbers go with sparse_categorical_crossentropy, and one-hot rows "
                         "with categorical_crossentropy"
                       : "");
  };
  if (loss_) check(loss_->name, labels_, loss_->criterion.link == "softmax");
  for (const auto& [metric, is_weighted] : metrics_) check(metric.name, metric.labels, false);
}

void Head::check_labels(std::span<const float> labels, int64_t sample,
                        const std::string& source) const {
  const auto check = [&](const std::string& name, Labels kind, std::optional<int64_t> ignored) {
    const bool are_classes = kind == Labels::classes;
    if (!are_classes && kind != Labels::probabilities) return;
    const auto most = static_cast<float>(are_classes ? shape_.back() - 1 : 1);
    for (const float label : labels) {
      if (label >= 0 && label <= most && (!are_classes || label == std::floor(label))) continue;
      if (ignored && label == static_cast<float>(*ignored)) continue;
      throw bad_input("{} has the label {} at index {}, out of range: {} takes {} from 0 to {}",
                      source, label, sample, name,
                      are_classes ? "the model's classes, whole numbers" : "values", most)
          .with_hint("if the labels name classes in another way, list those with --classes");
    }
  };
  if (loss_) check(loss_->name, labels_, loss_->criterion.ignored_class);
  for (const auto& [metric, is_weighted] : metrics_)
    check(metric.name, metric.labels, metric.ignored_class);
}

Shape Head::fit_weights(const Shape& shape, const std::string& source) const {
  Shape fitted = without_last_one(shape);
  const Shape whole = positions();
  if (fitted.size() > whole.size() || !std::equal(fitted.begin(), fitted.end(), whole.begin())) {
    throw bad_input("{} has weights of shape {}, but its output takes one a sample, or {}", source,
                    format_shape(shape), format_shape(whole));
  }
  fitted.resize(whole.size(), 1);
  return fitted;
}

void Head::set_class_weights(const std::vector<double>& weights) {
  class_weights_.emplace(Shape{std::ssize(weights)}, weights);
}

Head::Weighting Head::weigh(const HeadTargets& targets, bool training,
                            std::optional<int64_t> ignored) const {
  const at::Tensor y = targets.labels.reshape(batched(-1, label_shape()));
  Weighting weighting{targets.mask, targets.weights};
  if (ignored) weighting.counted = times(targets.mask, y.ne(*ignored).to(at::kFloat));
  if (class_weights_ && training) {
    const at::Tensor numbers =
        takes_one_hot() ? y.argmax(-1) : y.round().clamp_(0, classes() - 1).to(at::kLong);
    const at::Tensor own = class_weights_->beside(y).index_select(0, numbers.flatten());
    weighting.weights = times(weighting.weights, own.view(batched(-1, positions())));
  }
  weighting.weights = times(weighting.weights, weighting.counted);
  if (weighting.weights.defined())
    weighting.weights = weighting.weights.expand(batched(-1, positions()));
  return weighting;
}

bool Head::has_user_code() const {
  return (loss_ && loss_->criterion.sees_whole_batch) ||
         std::ranges::any_of(metrics_,
                             [](const auto& entry) { return entry.first.sees_whole_batch; });
}

bool Head::has_stateful_metric() const {
  return std::ranges::any_of(metrics_, [](const auto& entry) { return !!entry.first.advance; });
}

bool Head::has_varying_divisor() const {
  if (!loss_ || loss_->divisor == Loss::Divisor::none) return false;
  return output_.mask || loss_->criterion.ignored_class || loss_->divisor == Loss::Divisor::weights;
}

at::Tensor Head::count(const Weighting& weighting) const {
  const at::Tensor& terms =
      loss_->divisor == Loss::Divisor::weights ? weighting.weights : weighting.counted;
  return terms.defined() && has_varying_divisor() ? terms.sum(at::kDouble) : at::Tensor();
}

double Head::count(const HeadTargets& targets) const {
  const at::Tensor total = count(weigh(targets, /*training=*/true, loss_->criterion.ignored_class));
  return total.defined() ? total.item<double>()
                         : static_cast<double>(targets.labels.size(0) * element_count(positions()));
}

at::Tensor Head::score(const Step& step, const at::Tensor& output, const HeadTargets& targets,
                       double divisor, Tensors& sums) const {
  const auto labels_for = [&](Labels kind) {
    return targets.labels.reshape(batched(-1, shape_for(kind)));
  };
  const auto predicted = [&](const at::Tensor& values) {
    return Estimate(values.dim() == 1 ? values.unsqueeze(1) : values, link_ ? &*link_ : nullptr);
  };
  at::Tensor gradient;
  if (loss_) {
    const c10::AutoGradMode tracing(step.training);
    const at::Tensor leaf = output.detach().requires_grad_(step.training);
    const Weighting weighting = weigh(targets, step.training, loss_->criterion.ignored_class);
    const at::Tensor values = loss_->criterion.values(predicted(leaf), labels_for(labels_));
    const at::Tensor sum = times(values, weighting.weights).sum(at::kDouble);
    // Keras reports the mean over the samples of their batches' losses.
    const bool is_sum = loss_->divisor == Loss::Divisor::none;
    const at::Tensor counted = count(weighting);
    sums.push_back(at::stack({is_sum ? sum.detach().mul(step.batch_size) : sum.detach(),
                              counted.defined()
                                  ? counted
                                  : sum.new_full({}, is_sum ? output.size(0) : values.numel())}));
    // Divided by the count of the whole batch, the gradients of all its parts simply add up.
    if (!has_varying_divisor())
      divisor = is_sum ? 1 : static_cast<double>(step.batch_size * element_count(positions()));
    if (step.training) gradient = gradient_of(sum.mul(ratio(loss_weight_, divisor)), leaf);
  }
  const Estimate prediction = predicted(output);
  for (const auto& [metric, is_weighted] : metrics_) {
    const at::Tensor weights =
        is_weighted ? weigh(targets, step.training, std::nullopt).weights : targets.mask;
    const at::Tensor labels = labels_for(metric.labels);
    sums.push_back(metric.advance ? metric.advance(state_after(sums, step, metric.size), labels,
                                                   prediction.output(), weights)
                                  : metric.sums(prediction, labels, weights));
  }
  return gradient;
}

}  // namespace abreast::engine
