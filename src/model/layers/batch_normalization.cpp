// Ioffe and Szegedy (2015), with the statistics of the whole batch however it is shared.

#include <ATen/ops/addcmul.h>
#include <ATen/ops/stack.h>

#include "comm/communicator.h"
#include "model/channels.h"
#include "model/layers/batch_normalization.h"
#include "model/layers/layers.h"

namespace abreast {
namespace {

struct Moments {
  at::Tensor mean;
  at::Tensor variance;  // biased, as Keras 3 uses it for the moving average too
  at::Tensor count;
};

// Merges the replicas' (count, mean, sum of squared deviations) rows, after Chan, Golub and
// LeVeque. Sums of squares would be simpler, but cancel badly in float32 when the mean is large.
Moments merge_moments(Communicator& group, const at::Tensor& mine) {
  const at::Tensor all = mine.new_empty({group.size(), 3, mine.size(1)});
  group.all_gather(mine, all).wait();
  const at::Tensor counts = all.select(1, 0);
  const at::Tensor means = all.select(1, 1);
  const at::Tensor total = counts.sum(0).clamp_min_(1);
  const at::Tensor mean = counts.div(total).mul_(means).sum(0);
  return {mean, all.select(1, 2).addcmul(counts, means.sub(mean).square_()).sum(0).div_(total),
          total};
}

// Parameters: gamma if `scale`, beta if `center`, the moving mean and the moving variance.
// A second input is a mask, which keeps padding out of the statistics.
// Tensors are viewed as (outer, channels, inner).
class BatchNormalization final : public Operation {
 public:
  using Options = BatchNormOptions;

  explicit BatchNormalization(const Options& options) : options_(options) {}

  Tensors forward(Call& call, const Tensors& inputs) const override {
    const at::Tensor x = folded(inputs[0]);
    const at::Tensor mask = inputs.size() > 1 ? inputs[1].reshape({-1, 1, 1}) : at::Tensor();
    const Moments moments = uses_batch(call) ? batch_moments(call, x, mask) : moving_moments(call);
    const at::Tensor inverse = moments.variance.add(options_.epsilon).rsqrt_();
    const at::Tensor factor = options_.scale ? inverse.mul(call.parameters[0]) : inverse;
    if (call.backward_follows) call.saved = {x, moments.mean, inverse, factor, moments.count, mask};
    const at::Tensor y = map_channels(
        {x, moments.mean}, factor, options_.center ? call.parameters[beta_index()] : at::Tensor());
    return {y.reshape(inputs[0].sizes())};
  }

  Tensors backward(Call& call, const Tensors& output_gradients) const override {
    const Shifted centered{call.saved[0], call.saved[1]};
    const at::Tensor& inverse = call.saved[2];
    const at::Tensor& factor = call.saved[3];
    const at::Tensor& mask = call.saved[5];
    const at::Tensor dy = folded(output_gradients[0]);
    const at::IntArrayRef shape = output_gradients[0].sizes();
    const bool learns = call.gradients[0].defined();
    at::Tensor sums;
    if (learns || !options_.frozen) sums = channel_sums({dy}, centered);
    // This replica's part only: reducing the buckets adds up the parts, once.
    if (learns && options_.scale) call.gradients[0].addcmul_(sums[1], inverse);
    if (learns && options_.center) call.gradients[beta_index()].add_(sums[0]);
    if (!call.wants_gradient[0]) return Tensors(1);
    if (options_.frozen) return {map_channels({dy}, factor, {}).reshape(shape)};

    if (call.batch_group != nullptr) call.batch_group->all_reduce(sums).wait();
    sums.div_(call.saved[4]).mul_(factor).neg_();
    const at::Tensor slope = sums[1].mul(inverse.square());
    if (!mask.defined()) return {map_channels(centered, slope, sums[0], dy, factor).reshape(shape)};
    return {map_channels({dy}, factor, {})
                .addcmul_(mask, map_channels(centered, slope, sums[0]))
                .reshape(shape)};
  }

  void forward_without_samples(Call& call) const override {
    if (!uses_batch(call) || call.batch_group == nullptr) return;
    move_averages(call, merge_moments(*call.batch_group, zero_rows(call, 3)));
  }

  void backward_without_samples(Call& call) const override {
    if (options_.frozen || call.batch_group == nullptr || !call.wants_gradient[0]) return;
    call.batch_group->all_reduce(zero_rows(call, 2)).wait();
  }

 private:
  static Moments moving_moments(const Call& call) {
    return {call.parameters[call.parameters.size() - 2], call.parameters.back()};
  }

  bool uses_batch(const Call& call) const { return call.step.training && !options_.frozen; }
  size_t beta_index() const { return options_.scale ? 1 : 0; }
  at::Tensor folded(const at::Tensor& x) const {
    return x.reshape({-1, options_.channels, options_.inner});
  }
  at::Tensor zero_rows(const Call& call, int64_t rows) const {
    return call.parameters[0].new_zeros({rows, options_.channels});
  }

  Moments batch_moments(Call& call, const at::Tensor& x, const at::Tensor& mask) const {
    if (!call.statistics.empty())
      return {call.statistics[0], call.statistics[1], call.statistics[2]};
    const at::Tensor count = mask.defined()
                                 ? mask.sum().expand({options_.channels})
                                 : x.new_full({options_.channels}, x.size(0) * x.size(2));
    const at::Tensor divisor = mask.defined() ? count.clamp_min(1) : count;
    // Deviations from a guess at the mean need only one pass, and do not cancel as squares would.
    const at::Tensor some = mask.defined() ? x.mul(mask) : x.narrow(0, 0, divide_up(x.size(0), 8));
    const at::Tensor guess = channel_sums({some}, {some})[0];
    mask.defined() ? guess.div_(divisor) : guess.div_(some.size(0) * x.size(2));
    const Shifted deviations =
        mask.defined() ? Shifted{x.sub(guess.unsqueeze(1)).mul_(mask)} : Shifted{x, guess};
    const at::Tensor sums = channel_sums(deviations, deviations);
    const at::Tensor error = sums[0].div(divisor);
    const at::Tensor mean = guess.add(error);
    const at::Tensor squares = sums[1].addcmul(sums[0], error, -1).clamp_min_(0);
    Moments moments = call.batch_group == nullptr
                          ? Moments{mean, squares.div(divisor), divisor}
                          : merge_moments(*call.batch_group, at::stack({count, mean, squares}));
    move_averages(call, moments);
    call.statistics = {moments.mean, moments.variance, moments.count};
    return moments;
  }

  void move_averages(Call& call, const Moments& batch) const {
    const Moments moving = moving_moments(call);
    moving.mean.lerp_(batch.mean, 1 - options_.momentum);
    const at::Tensor variance =
        options_.averages_unbiased
            ? batch.variance.mul(batch.count).div_(batch.count.sub(1).clamp_min_(1))
            : batch.variance;
    moving.variance.lerp_(variance, 1 - options_.momentum);
  }

  Options options_;
};

ValueId build(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  const ValueId input = layer.input(1);
  const Shape shape = layer.shape(input);
  const int64_t axis = layer.axis(shape);
  const BatchNormalization::Options options{
      .channels = shape[axis],
      .inner = element_count(std::span(shape).subspan(axis + 1)),
      .momentum = settings.number("momentum", 0.99),
      .epsilon = settings.number("epsilon", 1e-3),
      .scale = settings.flag("scale", true),
      .center = settings.flag("center", true),
      .frozen = !layer.use().trainable || layer.use().only_infers};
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
  if (layer.mask() && !options.frozen) {
    inputs.push_back(*layer.mask());
    if (options.inner != 1 || layer.shape(inputs[1]) != Shape(shape.begin(), shape.end() - 1)) {
      throw layer.error("with a mask, it must normalise the last axis");
    }
  }
  return layer.emit(std::make_shared<BatchNormalization>(options), inputs, weights, {shape})[0];
}

}  // namespace

std::shared_ptr<Operation> make_batch_normalization(const BatchNormOptions& options) {
  return std::make_shared<BatchNormalization>(options);
}

layers::Kinds layers::batch_normalization() {
  return {{"BatchNormalization", build, Masks::keep,
           "Not `renorm`. `--batch-norm` takes the place of `synchronized`."}};
}

}  // namespace abreast
