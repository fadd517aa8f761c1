// Ioffe and Szegedy (2015), with the statistics of the whole batch however it is shared.

#include <ATen/ops/addcmul.h>
#include <ATen/ops/batch_norm_backward_elemt.h>
#include <ATen/ops/batch_norm_backward_reduce.h>
#include <ATen/ops/batch_norm_elemt.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/leaky_relu_backward.h>
#include <ATen/ops/stack.h>

#include "runtime/comm/moments.h"
#include "runtime/comm/sync_batch_norm.h"
#include "runtime/device/channels.h"
#include "train/layers/activation.h"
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
};

// Parameters: gamma if `scale`, beta if `center`, the moving mean and the moving variance.
// A second input is a mask, which keeps padding out of the statistics.
// Tensors are viewed as (outer, channels, inner).
class BatchNormalization final : public Operation {
 public:
  using Options = BatchNormOptions;

  explicit BatchNormalization(const Options& options) : options_(options) {}

  const Options& options() const { return options_; }

  Tensors forward(Call& call, const Tensors& inputs) const override {
    at::Tensor x = folded(inputs[0]);
    const at::Tensor mask = inputs.size() > 1 ? by_row(inputs[1], x) : at::Tensor();
    if (uses_gpu_kernels(call, x.device()))
      return {forward_on_gpu(call, x).reshape(inputs[0].sizes())};
    x = x.to(at::kFloat);
    const Moments moments = uses_batch(call) ? batch_moments(call, x, mask) : moving_moments(call);
    const at::Tensor inverse = moments.variance.add(options_.epsilon).rsqrt_();
    const at::Tensor factor = options_.scale ? inverse.mul(call.parameters[0]) : inverse;
    if (call.backward_follows) call.saved = {x, moments.mean, inverse, factor, moments.count, mask};
    const at::Tensor y =
        map_channels({x, moments.mean}, factor, beta(call), rectifier_for(call, factor));
    return {y.reshape(inputs[0].sizes())};
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    if (call.saved.size() == kSavedOnGpu) return {backward_on_gpu(call, output_gradients[0])};
    const Shifted centered{call.saved[0], call.saved[1]};
    const at::Tensor& inverse = call.saved[2];
    const at::Tensor& factor = call.saved[3];
    const at::Tensor& mask = call.saved[5];
    const at::Tensor dy = folded(output_gradients[0]).to(at::kFloat);
    const at::IntArrayRef shape = output_gradients[0].sizes();
    const bool learns = call.gradients[0].defined();
    const std::optional<Rectifier> rectifier = rectifier_for(call, factor);
    at::Tensor sums;
    if (learns || !options_.frozen) sums = channel_sums({dy}, centered, rectifier);
    if (learns) add_gradients(call, sums[0], sums[1], inverse);
    if (!call.wants_gradient[0]) return Tensors(1);
    if (options_.frozen)
      return {
          map_gradient(centered, zero_rows(call, 1)[0], {}, dy, factor, rectifier).reshape(shape)};

    if (call.batch_group != nullptr) call.batch_group->all_reduce(sums).wait();
    sums.div_(call.saved[4]).mul_(factor).neg_();
    const at::Tensor slope = sums[1].mul(inverse.square());
    return {
        map_gradient({centered.values, centered.shift, mask}, slope, sums[0], dy, factor, rectifier)
            .reshape(shape)};
  }

  bool takes_half(c10::Device device) const override { return device.is_cuda(); }

  void forward_without_samples(Call& call) const override {
    if (!uses_batch(call) || call.batch_group == nullptr || !call.statistics.empty()) return;
    if (uses_gpu_kernels(call, call.device)) {
      gather_on_gpu(call, zero_rows(call, 0));
      return;
    }
    const Moments moments = merge_moments(*call.batch_group, zero_rows(call, 3));
    move_averages(call, moments);
    call.statistics = {moments.mean, moments.variance, moments.count};
  }

  void backward_without_samples(Call& call) const override {
    if (options_.frozen || call.batch_group == nullptr || !call.wants_gradient[0]) return;
    call.batch_group->all_reduce(zero_rows(call, 2)).wait();
  }

 private:
  static constexpr size_t kSavedOnGpu = 5;

  bool uses_gpu_kernels(const Call& call, c10::Device device) const {
    return can_use_gpu_kernels(device, call.batch_group) && uses_batch(call) && !options_.has_mask;
  }

  // Keras' moving variance is biased, so the kernel that merges the ranks' cannot move it.
  void gather_on_gpu(Call& call, const at::Tensor& rows) const {
    const auto [mean, inverse, counts] =
        gather_statistics(call.batch_group, rows, options_.epsilon);
    move_averages(call, {mean, inverse.pow(-2).sub_(options_.epsilon).clamp_min_(0)});
    call.statistics = {mean, inverse, counts};
  }

  at::Tensor forward_on_gpu(Call& call, const at::Tensor& given) const {
    const at::Tensor x = given.contiguous();
    if (call.statistics.empty()) gather_on_gpu(call, x);
    const at::Tensor& inverse = call.statistics[1];
    at::Tensor y = at::batch_norm_elemt(x, gamma(call), beta(call), call.statistics[0], inverse,
                                        options_.epsilon);
    if (options_.leak) at::leaky_relu_(y, *options_.leak);
    if (call.backward_follows)
      call.saved = {x, call.statistics[0], inverse, call.statistics[2],
                    options_.leak ? y : at::Tensor()};
    return y;
  }

  at::Tensor backward_on_gpu(Call& call, const at::Tensor& arriving) const {
    const auto& [x, mean, inverse, counts, y] =
        std::tie(call.saved[0], call.saved[1], call.saved[2], call.saved[3], call.saved[4]);
    at::Tensor dy = folded(arriving).to(x.scalar_type()).contiguous();
    if (options_.leak) dy = at::leaky_relu_backward(dy, y, *options_.leak, /*self_is_result=*/true);
    auto [sum, product, unused_1, unused_2] =
        at::batch_norm_backward_reduce(dy, x, mean, inverse, gamma(call), true, false, false);
    add_gradients(call, sum, product, inverse);
    if (!call.wants_gradient[0]) return {};
    if (call.batch_group != nullptr) {
      const at::Tensor sums = at::stack({sum, product});
      call.batch_group->all_reduce(sums).wait();
      std::tie(sum, product) = std::pair(sums[0], sums[1]);
    }
    return at::batch_norm_backward_elemt(dy, x, mean, inverse, gamma(call), sum, product,
                                         counts.to(at::kInt))
        .reshape(arriving.sizes());
  }

  // This replica's part only: reducing the buckets adds up the parts, once.
  void add_gradients(Call& call, const at::Tensor& sum, const at::Tensor& product,
                     const at::Tensor& inverse) const {
    if (!call.gradients[0].defined()) return;
    if (options_.scale) call.gradients[0].addcmul_(product, inverse);
    if (options_.center) call.gradients[beta_index()].add_(sum);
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
  std::optional<Rectifier> rectifier_for(const Call& call, const at::Tensor& factor) const {
    if (!options_.leak) return std::nullopt;
    return Rectifier{*options_.leak, factor, beta(call)};
  }
  at::Tensor folded(const at::Tensor& x) const {
    return x.reshape({-1, options_.channels, options_.inner});
  }
  // A mask may leave out axes before the channels, as one of steps does in a spectrogram.
  static at::Tensor by_row(const at::Tensor& mask, const at::Tensor& x) {
    return mask.to(at::kFloat)
        .reshape({-1, 1})
        .expand({-1, x.size(0) / mask.numel()})
        .reshape({-1, 1, 1});
  }
  at::Tensor zero_rows(const Call& call, int64_t rows) const {
    return call.parameters[0].new_zeros({rows, options_.channels});
  }

  Moments batch_moments(Call& call, const at::Tensor& x, const at::Tensor& mask) const {
    if (!call.statistics.empty())
      return {call.statistics[0], call.statistics[1], call.statistics[2]};
    const at::Tensor mine = channel_moments(x, mask);
    const at::Tensor divisor = mask.defined() ? mine[0].clamp_min(1) : mine[0];
    Moments moments = call.batch_group == nullptr ? Moments{mine[1], mine[2].div(divisor), divisor}
                                                  : merge_moments(*call.batch_group, mine);
    move_averages(call, moments);
    call.statistics = {moments.mean, moments.variance, moments.count};
    return moments;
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

void fuse_rectifiers(Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  std::map<ValueId, Node*> normalised;
  for (Node& node : graph.nodes) {
    const auto* norm = dynamic_cast<const BatchNormalization*>(node.operation.get());
    if (norm != nullptr && norm->options().inner == 1 && uses[node.outputs[0]] == 1)
      normalised[node.outputs[0]] = &node;
    const auto* activation = dynamic_cast<const ActivationNode*>(node.operation.get());
    if (activation == nullptr || activation->activation().leak.value_or(-1) < 0 ||
        !normalised.contains(node.inputs[0]))
      continue;
    Node& before = *normalised[node.inputs[0]];
    BatchNormOptions options = static_cast<const BatchNormalization&>(*before.operation).options();
    options.leak = activation->activation().leak;
    before.operation = std::make_shared<BatchNormalization>(options);
    node.operation = std::make_shared<Identity>();
    for (Node* changed : {&before, &node})
      changed->recipe += changed->recipe.empty() ? "" : " fused";
  }
}

layers::Kinds layers::batch_normalization() {
  return {{"BatchNormalization", build_batch_normalization, Masks::keep,
           "Not `renorm`. `--batch-norm` takes the place of `synchronized`."}};
}

}  // namespace abreast::engine
