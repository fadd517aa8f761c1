// Ioffe and Szegedy (2015), with the statistics of the whole batch however it is shared.

#include <ATen/ops/batch_norm_backward_elemt.h>
#include <ATen/ops/batch_norm_backward_reduce.h>
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/stack.h>

#include "runtime/comm/moments.h"
#include "runtime/comm/sync_batch_norm.h"
#include "runtime/device/channels.h"
#include "train/layers/batch_normalization.h"
#include "train/layers/layers.h"

namespace abreast::engine {
namespace {

struct BatchNormOptions {
  int64_t channels = 0;
  int64_t inner = 1;
  double momentum = 0;  // the part of the averages that is kept
  double epsilon = 0;
  bool scale = true;
  bool center = true;
  bool has_mask = false;
  bool frozen = false;         // uses the moving statistics even in training
  std::optional<double> leak;  // of a ReLU that it applies too
  bool has_residual = false;   // which it adds before that
};

// Parameters: gamma if `scale`, beta if `center`, the moving mean and the moving variance.
// A second input is the residual, or else a mask, which keeps padding out of the statistics.
// Tensors are viewed as (outer, channels, inner).
class BatchNormalization final : public Operation {
 public:
  using Options = BatchNormOptions;

  explicit BatchNormalization(const Options& options) : options_(options) {}

  const Options& options() const { return options_; }

  bool takes_half(c10::Device device) const override { return device.is_cuda(); }

  at::Tensor forward_message(Call& call, const Tensors& inputs) const override {
    if (!uses_batch(call) || !call.statistics.empty()) return {};
    if (uses_gpu_kernels(call)) {
      return statistics_message(
          inputs.empty() ? zero_rows(call, 0) : folded(inputs[0]).contiguous(), options_.epsilon);
    }
    if (inputs.empty()) return zero_rows(call, 3);
    return channel_moments(folded(inputs[0]).to(at::kFloat), mask_of(inputs));
  }

  void forward_without_samples(Call& call) const override {
    if (call.batch_group != nullptr) take_statistics(call, {});
  }

  Tensors forward(Call& call, const Tensors& inputs) const override {
    take_statistics(call, inputs);
    const bool is_on_gpu = uses_gpu_kernels(call);
    const at::Tensor x =
        is_on_gpu ? folded(inputs[0]).contiguous() : folded(inputs[0]).to(at::kFloat);
    const at::Tensor residual = options_.has_residual ? folded(inputs[1]) : at::Tensor();
    const Statistics statistics = statistics_of(call);
    const at::Tensor y = is_on_gpu ? normalize_on_gpu(call, x, statistics, residual)
                                   : normalize(call, x, statistics, residual);
    if (call.backward_follows) {
      call.saved = {x,
                    mask_of(inputs),
                    gates_by_result(call) ? y : at::Tensor(),
                    statistics.mean,
                    statistics.inverse,
                    statistics.count};
    }
    return {y.reshape(inputs[0].sizes())};
  }

  at::Tensor backward_message(Call& call, const Tensors& output_gradients) const override {
    const bool needs_sums = !options_.frozen && call.wants_gradient[0];
    if (output_gradients.empty()) return needs_sums ? zero_rows(call, 2) : at::Tensor();
    const Saved saved(call);
    at::Tensor dy = folded(output_gradients[0]).to(saved.x.scalar_type()).contiguous();
    if (gates_by_result(call))
      dy = at::leaky_relu_backward(dy, saved.y, *options_.leak, /*self_is_result=*/true);
    call.saved.push_back(dy);
    const bool learns = call.gradients[0].defined();
    if (!learns && !needs_sums) return {};
    const at::Tensor sums = gradient_sums(call, saved, dy);
    // This replica's part only: reducing the buckets adds up the parts, once.
    if (learns && options_.scale) call.gradients[0].addcmul_(sums[1], saved.statistics.inverse);
    if (learns && options_.center) call.gradients[beta_index()].add_(sums[0]);
    return needs_sums ? sums : at::Tensor();
  }

  void backward_without_samples(Call& call) const override { batch_sums(call, {}); }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    const at::Tensor sums = batch_sums(call, output_gradients);
    const at::Tensor& dy = call.saved.back();
    const at::IntArrayRef shape = output_gradients[0].sizes();
    Tensors gradients(1);
    if (call.wants_gradient[0]) gradients[0] = input_gradient(call, dy, sums).reshape(shape);
    if (options_.has_residual) gradients.push_back(dy.view(shape));
    return gradients;
  }

 private:
  struct Statistics {
    at::Tensor mean;
    at::Tensor inverse;  // of the deviation
    at::Tensor count;    // on a GPU, each replica's
  };

  // The backward pass adds one more: the gradient that arrives, with any gate by the result.
  struct Saved {
    static constexpr size_t kCount = 6;

    explicit Saved(const Call& call)
        : x(call.saved[0]),
          mask(call.saved[1]),
          y(call.saved[2]),
          statistics{call.saved[3], call.saved[4], call.saved[5]} {}

    at::Tensor x, mask, y;
    Statistics statistics;
  };

  bool uses_gpu_kernels(const Call& call) const {
    return can_use_gpu_kernels(call.parameters[0].device(), call.batch_group) && uses_batch(call) &&
           !options_.has_mask;
  }

  // Otherwise the passes work the sign out again from the input.
  bool gates_by_result(const Call& call) const {
    return options_.leak && (options_.has_residual || uses_gpu_kernels(call));
  }

  // Keras' moving variance is biased, so the GPU's kernel that merges the ranks' cannot move it.
  void take_statistics(Call& call, const Tensors& inputs) const {
    at::Tensor messages = std::exchange(call.exchanged, {});
    if (!uses_batch(call) || !call.statistics.empty()) return;
    if (!messages.defined())
      messages = gather_rows(call.batch_group, forward_message(call, inputs));
    if (uses_gpu_kernels(call)) {
      const auto [mean, inverse, counts] = merge_statistics(messages, options_.epsilon);
      move_averages(call, {mean, inverse.pow(-2).sub_(options_.epsilon).clamp_min_(0)});
      call.statistics = {mean, inverse, counts};
    } else {
      const Moments moments = merge_moments(messages);
      move_averages(call, moments);
      call.statistics = {moments.mean, inverse_deviation(moments), moments.count};
    }
  }

  Statistics statistics_of(const Call& call) const {
    if (uses_batch(call)) return {call.statistics[0], call.statistics[1], call.statistics[2]};
    return {moving_moments(call).mean, inverse_deviation(moving_moments(call))};
  }

  at::Tensor normalize(const Call& call, const at::Tensor& x, const Statistics& statistics,
                       const at::Tensor& residual) const {
    const at::Tensor factor = factor_of(call, statistics);
    return residual.defined() ? map_with_residual({x, statistics.mean}, factor, beta(call),
                                                  residual, *options_.leak)
                              : map_channels({x, statistics.mean}, factor, beta(call),
                                             rectifier_for(call, statistics));
  }

  at::Tensor normalize_on_gpu(const Call& call, const at::Tensor& x, const Statistics& statistics,
                              const at::Tensor& residual) const {
    at::Tensor y = at::batch_norm_elemt(x, gamma(call), beta(call), statistics.mean,
                                        statistics.inverse, options_.epsilon);
    if (residual.defined()) y.add_(residual);
    if (options_.leak) at::leaky_relu_(y, *options_.leak);
    return y;
  }

  // Two rows: the sums of dy, and of dy times the centred input.
  at::Tensor gradient_sums(const Call& call, const Saved& saved, const at::Tensor& dy) const {
    const auto& [mean, inverse, count] = saved.statistics;
    if (!uses_gpu_kernels(call))
      return channel_sums({dy}, {saved.x, mean}, rectifier_for(call, saved.statistics));
    const auto [sum, product, unused_1, unused_2] =
        at::batch_norm_backward_reduce(dy, saved.x, mean, inverse, gamma(call), true, false, false);
    return at::stack({sum, product});
  }

  // The same over the whole batch, if the input's gradient needs them.
  at::Tensor batch_sums(Call& call, const Tensors& output_gradients) const {
    if (call.exchanged.defined()) return std::exchange(call.exchanged, {}).view({2, -1});
    if (call.saved.size() > Saved::kCount) return {};
    at::Tensor sums = backward_message(call, output_gradients);
    if (sums.defined() && call.batch_group != nullptr) call.batch_group->all_reduce(sums).wait();
    return sums;
  }

  at::Tensor input_gradient(const Call& call, const at::Tensor& dy, const at::Tensor& sums) const {
    const Saved saved(call);
    const auto& [mean, inverse, count] = saved.statistics;
    if (uses_gpu_kernels(call)) {
      return at::batch_norm_backward_elemt(dy, saved.x, mean, inverse, gamma(call), sums[0],
                                           sums[1], count.to(at::kInt));
    }
    const at::Tensor factor = factor_of(call, saved.statistics);
    const std::optional<Rectifier> rectifier = rectifier_for(call, saved.statistics);
    if (options_.frozen)
      return map_gradient({saved.x, mean}, zero_rows(call, 1)[0], {}, dy, factor, rectifier);
    sums.div_(count).mul_(factor).neg_();
    return map_gradient({saved.x, mean, saved.mask}, sums[1].mul(inverse.square()), sums[0], dy,
                        factor, rectifier);
  }

  at::Tensor inverse_deviation(const Moments& moments) const {
    return moments.variance.add(options_.epsilon).rsqrt_();
  }
  at::Tensor factor_of(const Call& call, const Statistics& statistics) const {
    return options_.scale ? statistics.inverse.mul(gamma(call)) : statistics.inverse;
  }

  static Moments moving_moments(const Call& call) {
    return {call.parameters[call.parameters.size() - 2], call.parameters.back()};
  }

  bool uses_batch(const Call& call) const { return call.step.training && !options_.frozen; }
  size_t beta_index() const { return options_.scale ? 1 : 0; }
  at::Tensor gamma(const Call& call) const {
    return options_.scale ? call.parameters[0] : at::Tensor();
  }
  at::Tensor beta(const Call& call) const {
    return options_.center ? call.parameters[beta_index()] : at::Tensor();
  }
  std::optional<Rectifier> rectifier_for(const Call& call, const Statistics& statistics) const {
    if (!options_.leak || gates_by_result(call)) return std::nullopt;
    return Rectifier{*options_.leak, factor_of(call, statistics), beta(call)};
  }
  at::Tensor folded(const at::Tensor& x) const {
    return x.reshape({-1, options_.channels, options_.inner});
  }
  // A mask may leave out axes before the channels, as one of steps does in a spectrogram.
  at::Tensor mask_of(const Tensors& inputs) const {
    if (!options_.has_mask) return {};
    return inputs[1]
        .to(at::kFloat)
        .reshape({-1, 1})
        .expand({-1, folded(inputs[0]).size(0) / inputs[1].numel()})
        .reshape({-1, 1, 1});
  }
  at::Tensor zero_rows(const Call& call, int64_t rows) const {
    return call.parameters[0].new_zeros({rows, options_.channels});
  }

  void move_averages(Call& call, const Moments& batch) const {
    const Moments moving = moving_moments(call);
    moving.mean.lerp_(batch.mean, 1 - options_.momentum);
    moving.variance.lerp_(batch.variance, 1 - options_.momentum);
  }

  Options options_;
};

ValueId build_batch_normalization(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  const ValueId input = layer.input(1);
  const Shape shape = layer.shape(input);
  const int64_t axis = layer.axis(shape);
  const bool is_frozen = !layer.use().trainable || layer.use().only_infers;
  const BatchNormalization::Options options{
      .channels = shape[axis],
      .inner = element_count(std::span(shape).subspan(axis + 1)),
      .momentum = settings.number("momentum", 0.99),
      .epsilon = settings.number("epsilon", 1e-3),
      .scale = settings.flag("scale", true),
      .center = settings.flag("center", true),
      .has_mask = layer.mask() && !is_frozen,
      .frozen = is_frozen};
  settings.allow_only("renorm", {"false"});
  // Whether statistics span the replicas is the job's choice, --batch-norm, not the layer's.
  settings.skip({"synchronized", "renorm_clipping", "renorm_momentum"});

  const Shape channels{options.channels};
  const auto role = options.frozen ? Parameter::Role::frozen : Parameter::Role::statistic;
  const auto weights = layer.weights(
      {{"gamma", channels, "ones", options.scale},
       {"beta", channels, "zeros", options.center},
       {.name = "moving_mean", .shape = channels, .role = role},
       {.name = "moving_variance", .shape = channels, .start = "ones", .role = role}});
  LayerBuilder::Values inputs{input};
  if (options.has_mask) {
    inputs.push_back(*layer.mask());
    const Shape masked = layer.shape(inputs[1]);
    if (options.inner != 1 || masked.size() >= shape.size() ||
        !std::equal(masked.begin(), masked.end(), shape.begin())) {
      throw layer.error("with a mask, it must normalise the last axis");
    }
  }
  return layer.emit(std::make_shared<BatchNormalization>(options), inputs, weights, {shape})[0];
}

}  // namespace

void freeze_statistics(Graph& graph, Node& node) {
  const auto* norm = dynamic_cast<const BatchNormalization*>(node.operation.get());
  if (norm == nullptr) return;
  BatchNormOptions options = norm->options();
  options.frozen = true;
  node.operation = std::make_shared<BatchNormalization>(options);
  node.recipe += node.recipe.empty() ? "" : " frozen";
  for (const ParameterId id : node.parameters) graph.parameters[id].role = Parameter::Role::frozen;
}

bool can_take_rectifier(const Node& node) {
  const auto* norm = dynamic_cast<const BatchNormalization*>(node.operation.get());
  return norm != nullptr && norm->options().inner == 1 && !norm->options().leak;
}

bool take_rectifier(Node& node, double leak, std::optional<ValueId> residual) {
  BatchNormOptions options = static_cast<const BatchNormalization&>(*node.operation).options();
  if (residual && options.has_mask) return false;
  options.leak = leak;
  options.has_residual = residual.has_value();
  if (residual) node.inputs.push_back(*residual);
  node.operation = std::make_shared<BatchNormalization>(options);
  return true;
}

layers::Kinds layers::batch_normalization() {
  return {{"BatchNormalization", build_batch_normalization, Masks::keep,
           "Not `renorm`. `--batch-norm` takes the place of `synchronized`."}};
}

}  // namespace abreast::engine
