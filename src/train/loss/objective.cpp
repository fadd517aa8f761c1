#include "train/loss/objective.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <set>

#include <ATen/ops/zeros.h>
#include "runtime/executor/elements.h"
#include "runtime/executor/sharing.h"
#include "train/optim/weight_rules.h"

namespace abreast::engine {
namespace {

using Sums = std::span<const double>;

std::string column_for(const std::vector<Metric>& earlier, const std::string& prefix,
                       const std::string& metric, bool is_weighted) {
  const auto is_taken = [&](const std::string& name) {
    return std::ranges::count(earlier, name, &Metric::name) > 0;
  };
  std::string name = prefix + metric;
  if (is_weighted && is_taken(name)) name = prefix + "weighted_" + metric;
  if (name == "epoch" || name == "step" || is_taken(name))
    throw bad_input("metric '{}': the history already has a column of that name", name);
  return name;
}

}  // namespace

Objective::Objective(Graph& graph, const std::vector<HeadSpec>& heads,
                     const std::vector<ValueId>& penalties)
    : penalties_(penalties.size()),
      is_penalized_(!penalties.empty() || std::ranges::any_of(graph.parameters, is_regularized)),
      inputs_(graph.inputs) {
  graph.outputs.clear();
  for (const HeadSpec& head : heads) graph.outputs.push_back(head.output.value);
  for (const HeadSpec& head : heads) {
    if (head.output.mask) graph.outputs.push_back(*head.output.mask);
  }
  graph.outputs.insert(graph.outputs.end(), penalties.begin(), penalties.end());
  for (const HeadSpec& head : heads) heads_.emplace_back(graph, head);
  for (const Head& head : heads_)
    example_labels_.push_back(at::zeros(batched(1, head.label_shape())));
  graph.loss = find_traits(graph, c10::kCPU);
  find_mask_makers(graph);
  add_metrics();
}

Objective::Objective(Graph& graph, const std::vector<HeadSpec>& heads,
                     std::vector<UserMetric> user_metrics, Tensors example_labels,
                     c10::Device device)
    : user_metrics_(std::move(user_metrics)),
      example_labels_(std::move(example_labels)),
      is_penalized_(std::ranges::any_of(graph.parameters, is_regularized)) {
  for (const HeadSpec& head : heads) heads_.emplace_back(graph, head);
  graph.loss = find_traits(graph, device);
  add_metrics();
}

Objective::Objective(std::vector<Metric> reported, Tensors example_labels)
    : example_labels_(std::move(example_labels)),
      metrics_(std::move(reported)),
      is_reported_(true) {
  for (Metric& metric : metrics_) {
    const int64_t place = std::exchange(sum_count_, sum_count_ + 2);
    metric.read = [place](Sums sums) { return sums[place]; };
    metric.presence = place + 1;
  }
  states_ = {{0, sum_count_}};
}

// Under Keras' names.
void Objective::add_metrics() {
  const auto take = [&](int64_t size, const std::function<double(Sums)>& result) {
    return [=, first = std::exchange(sum_count_, sum_count_ + size)](Sums sums) {
      return result(sums.subspan(first, size));
    };
  };
  const auto mean = [](Sums sums) { return ratio(sums[0], sums[1]); };
  std::vector<std::pair<double, std::function<double(Sums)>>> terms;
  metrics_.push_back({"loss"});
  for (const UserMetric& own : user_metrics_) {
    if (terms.empty()) {
      terms.emplace_back(1, take(2, mean));
    } else {
      metrics_.push_back({own.name, false, take(2, mean)});
    }
  }
  for (const Head& head : heads_) {
    const std::string prefix = head.name().empty() ? "" : head.name() + "_";
    if (head.loss()) terms.emplace_back(head.loss_weight(), take(2, mean));
    if (head.loss() && !prefix.empty())
      metrics_.push_back({prefix + "loss", false, terms.back().second});
    for (const auto& [metric, is_weighted] : head.metrics()) {
      const std::string name = column_for(metrics_, prefix, metric.name, is_weighted);
      if (metric.advance) states_.push_back({sum_count_, sum_count_ + metric.size});
      metrics_.push_back({name, metric.is_better_higher, take(metric.size, metric.result)});
    }
  }
  if (is_penalized_) terms.emplace_back(1, take(2, mean));
  metrics_.front().read = [terms](Sums sums) {
    double total = 0;
    for (const auto& [weight, term] : terms) total += weight * term(sums);
    return total;
  };
}

void Objective::show_gradient_norm() {
  const int64_t place = norm_place_.emplace(std::exchange(sum_count_, sum_count_ + 2));
  metrics_.push_back({std::string(kGradientNorm), false,
                      [=](Sums sums) { return ratio(sums[place], sums[place + 1]); }});
}

void Objective::set_gradient_norm(const at::Tensor& sums, const at::Tensor& norm) const {
  // A step whose scaled gradients have overflowed does not count.
  sums[*norm_place_].copy_(norm.nan_to_num(0, 0));
  sums[*norm_place_ + 1].copy_(norm.isfinite());
}

void Objective::find_mask_makers(const Graph& graph) {
  std::set<ValueId> needed;
  for (const Head& head : heads_) {
    if (head.output().mask && head.has_varying_divisor()) needed.insert(*head.output().mask);
  }
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    const Node& node = graph.nodes[id];
    if (std::ranges::none_of(node.outputs, [&](ValueId value) { return needed.contains(value); }))
      continue;
    if (!node.parameters.empty()) {
      throw bad_input("the loss has a mask that depends on the weights of layer '{}'",
                      node.layers.front())
          .with_hint("mask the input instead");
    }
    needed.insert(node.inputs.begin(), node.inputs.end());
    mask_makers_.insert(mask_makers_.begin(), node);
  }
}

bool Objective::has_varying_divisors() const {
  return std::ranges::any_of(heads_, &Head::has_varying_divisor);
}

bool Objective::has_masks() const {
  return std::ranges::any_of(heads_,
                             [](const Head& head) { return head.output().mask.has_value(); });
}

std::vector<double> Objective::count_divisors(const Tensors& inputs, const Targets& targets) const {
  std::map<ValueId, at::Tensor> values;
  for (size_t i = 0; i < inputs.size(); ++i) values[inputs_[i]] = inputs[i];
  for (const Node& node : mask_makers_) {
    Call call;
    Tensors given(node.inputs.size());
    std::ranges::transform(node.inputs, given.begin(), [&](ValueId id) {
      return node.operation->has_open_shapes() ? values.at(id) : values.at(id).to(at::kFloat);
    });
    const Tensors made = node.operation->forward(call, given);
    for (size_t i = 0; i < made.size(); ++i) values[node.outputs[i]] = made[i];
  }
  std::vector<double> divisors(heads_.size());
  for (size_t i = 0; i < heads_.size(); ++i) {
    if (!heads_[i].has_varying_divisor()) continue;
    const std::optional<ValueId> mask = heads_[i].output().mask;
    divisors[i] = heads_[i].count(
        {targets.labels[i], targets.weights[i], mask ? values.at(*mask) : at::Tensor()});
  }
  return divisors;
}

Targets Objective::made_up_targets(int64_t samples, int64_t batch_size, c10::Device device) const {
  Targets targets{repeated(example_labels_, samples, device), Tensors(heads_.size())};
  if (has_user_loss() && batch_size > samples)
    targets.all_labels = repeated(example_labels_, batch_size, device);
  return targets;
}

LossTraits Objective::find_traits(const Graph& graph, c10::Device device) {
  LossTraits traits{.is_user_code = std::ranges::any_of(heads_, &Head::has_user_code)};
  // A metric with a state of its own sees each batch once, whole.
  traits.takes_plain_tensors = std::ranges::any_of(heads_, &Head::has_stateful_metric);
  for (UserMetric& metric : user_metrics_) {
    if (metric.takes_plain_tensors)
      metric.is_by_share = returns_count(metric, graph, example_labels_, device);
    if (metric.is_by_share) continue;
    traits.is_user_code = traits.takes_all_labels = true;
    traits.takes_plain_tensors |= metric.takes_plain_tensors;
  }
  if (!traits.takes_plain_tensors) return traits;
  traits.traffic.collectives = 1;
  for (const ValueId output : graph.outputs)
    traits.traffic.sample_bytes += static_cast<double>(graph.sample_bytes(output));
  return traits;
}

at::Tensor Objective::correction(const at::Tensor& sums, int64_t batch_size) const {
  return sums[1].reciprocal().mul_(batch_size).masked_fill_(sums[1].eq(0), 0).to(at::kFloat);
}

Objective::Score Objective::score(const Step& step, const Tensors& outputs,
                                  const Targets& targets) const {
  Score score{.gradients = Tensors(outputs.size())};
  Tensors sums;
  std::optional<UserCodeScope> scope;
  if (has_user_loss() || std::ranges::any_of(heads_, &Head::has_user_code))
    scope.emplace(step, RandomKey(0).with("loss"), outputs.front().device());
  for (const UserMetric& metric : user_metrics_) {
    const bool is_loss = &metric == user_metrics_.data();
    Measurement found = measure(metric, step, outputs, targets.labels, targets.all_labels,
                                /*differentiates=*/is_loss && step.training);
    sums.push_back(found.sums);
    if (found.gradients.empty()) continue;
    score.gradients = std::move(found.gradients);
    score.parameter_gradients = std::move(found.parameter_gradients);
  }
  auto mask = outputs.begin() + std::ssize(heads_);
  for (size_t i = 0; i < heads_.size(); ++i) {
    const HeadTargets own{targets.labels[i].to(at::kFloat), targets.weights[i],
                          heads_[i].output().mask ? *mask++ : at::Tensor()};
    const double divisor = targets.divisors.empty() ? 1 : targets.divisors[i];
    const at::Tensor gradient =
        heads_[i].score(step, outputs[i].to(at::kFloat), own, divisor, sums);
    if (gradient.defined()) score.gradients[i] = gradient;
  }
  if (is_penalized_) {
    const at::Tensor total = sums.front().new_zeros({});
    for (size_t i = outputs.size() - penalties_; i < outputs.size(); ++i) {
      total.add_(outputs[i].sum(at::kDouble));
      if (!step.training) continue;
      score.gradients[i] =
          outputs[i].new_full(outputs[i].sizes(), 1 / static_cast<double>(step.batch_size));
    }
    sums.push_back(at::stack({total, total.new_full({}, outputs.front().size(0))}));
  }
  if (norm_place_) sums.push_back(sums.front().new_zeros({2}));
  score.sums = sums.size() == 1 ? sums.front() : at::cat(sums);
  return score;
}

void Objective::add_weight_penalty(const at::Tensor& sums, const at::Tensor& penalty,
                                   int64_t batch_size) const {
  if (penalty.defined()) sums[norm_place_.value_or(sum_count_) - 2].add_(penalty, batch_size);
}

}  // namespace abreast::engine
