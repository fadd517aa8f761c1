#include "train/layers/activation.h"

#include <ATen/ops/celu.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardsigmoid.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/relu6.h>
#include <ATen/ops/selu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/softshrink.h>

#include "train/layers/layers.h"

namespace abreast::engine {
namespace {

using layers::X;

const std::map<std::string, at::Tensor (*)(X)>& functions() {
  static const std::map<std::string, at::Tensor (*)(X)> all{
      {"celu", [](X x) { return at::celu(x); }},
      {"elu", [](X x) { return at::elu(x); }},
      {"exponential", [](X x) { return x.exp(); }},
      {"gelu", [](X x) { return at::gelu(x); }},
      {"hard_shrink", [](X x) { return x.hardshrink(); }},
      {"hard_sigmoid", [](X x) { return at::hardsigmoid(x); }},
      {"hard_silu", [](X x) { return at::hardswish(x); }},
      {"hard_swish", [](X x) { return at::hardswish(x); }},
      {"hard_tanh", [](X x) { return at::hardtanh(x); }},
      {"leaky_relu", [](X x) { return at::leaky_relu(x, 0.2); }},
      {"linear", [](X x) { return x; }},
      {"log_sigmoid", [](X x) { return at::log_sigmoid(x); }},
      {"log_softmax", [](X x) { return x.log_softmax(-1); }},
      {"mish", [](X x) { return at::mish(x); }},
      {"relu", [](X x) { return x.relu(); }},
      {"relu6", [](X x) { return at::relu6(x); }},
      {"selu", [](X x) { return at::selu(x); }},
      {"sigmoid", [](X x) { return x.sigmoid(); }},
      {"silu", [](X x) { return at::silu(x); }},
      {"soft_shrink", [](X x) { return at::softshrink(x); }},
      {"softmax", [](X x) { return x.softmax(-1); }},
      {"softplus", [](X x) { return at::softplus(x); }},
      {"softsign", [](X x) { return x.div(x.abs().add(1)); }},
      {"squareplus", [](X x) { return x.square().add(4).sqrt().add(x).div(2); }},
      {"swish", [](X x) { return at::silu(x); }},
      {"tanh", [](X x) { return x.tanh(); }},
      {"tanh_shrink", [](X x) { return x.sub(x.tanh()); }},
  };
  return all;
}

Activation named(const std::string& name) {
  return {name, functions().at(name), name == "relu" ? std::optional(0.0) : std::nullopt};
}

Activation relu(Settings& settings) {
  const double slope = settings.number("negative_slope", 0);
  const double threshold = settings.number("threshold", 0);
  const double most = settings.number("max_value", INFINITY);
  if (slope == 0 && threshold == 0) {
    if (std::isinf(most)) return named("relu");
    return {"", [=](X x) { return at::hardtanh(x, 0, most); }};
  }
  return {"", [=](X x) {
            const at::Tensor above = x.masked_fill(x.le(threshold), 0).clamp_max(most);
            return above.sub(x.neg().add(threshold).relu(), slope);
          }};
}

Activation leaky_relu(Settings& settings) {
  const double slope = settings.number("negative_slope", 0.3);
  return {"", [=](X x) { return at::leaky_relu(x, slope); }, slope};
}

Activation elu(Settings& settings) {
  return {"", [alpha = settings.number("alpha", 1)](X x) { return at::elu(x, alpha); }};
}

std::optional<Activation> find_activation(Settings settings);

// This is how Keras 3 can hold the hard_sigmoid of Keras 2.
std::optional<Activation> in_sequence(const Json& layers) {
  std::vector<Activation> steps;
  for (const Settings& layer : Settings::list(layers, "layer")) {
    if (layer.class_name() == "InputLayer") continue;
    const std::optional<Activation> step = find_activation(layer);
    if (!step) return std::nullopt;
    steps.push_back(*step);
  }
  return Activation{"", [steps](at::Tensor x) {
                      for (const Activation& step : steps) x = step.apply(x);
                      return x;
                    }};
}

std::optional<Activation> find_activation(Settings settings) {
  const std::string& name = settings.class_name();
  if (functions().contains(name)) return named(name);
  std::optional<Activation> found;
  if (name == "ReLU") found = relu(settings);
  if (name == "LeakyReLU") found = leaky_relu(settings);
  if (name == "ELU") found = elu(settings);
  if (name == "Activation") found = read_activation(settings, "activation", "linear");
  if (name == "Softmax" && settings.integer("axis", -1) == -1) found = named("softmax");
  if (name == "Sequential" && settings.has("layers")) found = in_sequence(*settings.raw("layers"));
  if (name == "Rescaling") {
    const double scale = settings.number("scale");
    const double offset = settings.number("offset", 0);
    found = {"", [=](X x) { return x.mul(scale).add_(offset); }};
  }
  settings.skip({"name", "trainable", "dtype", "build_input_shape"});
  if (found) settings.finish();
  return found;
}

ValueId emit(const LayerBuilder& layer, const Activation& activation, ValueId input) {
  if (activation.name == "linear") return input;
  if (activation.name.ends_with("softmax") && layer.shape(input).empty()) {
    throw layer.error("a softmax over the batch axis is not supported");
  }
  return layer.emit(std::make_shared<ActivationNode>(activation), {input}, {},
                    {layer.shape(input)})[0];
}

ValueId softmax(LayerBuilder& layer) {
  const Shape shape = layer.shape(layer.input(1));
  Shape axes = layer.axes(shape);
  if (!layer.mask() && axes == Shape{std::ssize(shape) - 1}) {
    return emit(layer, named("softmax"), layer.input());
  }
  for (int64_t& axis : axes) ++axis;
  const auto over_axes = [=](X x) { return x.sub(x.logsumexp(axes, /*keepdim=*/true)).exp(); };
  if (!layer.mask()) return layer.map(over_axes, layer.input());
  if (layer.shape(*layer.mask()) != shape)
    throw layer.error("its mask must have the shape of its input");
  layer.set_mask(std::nullopt);
  return layer.combine(
      [=](const Tensors& x) { return over_axes(mask_scores(x[0], x[1].eq(0))).mul(x[1]); },
      {layer.input(), *layer.mask()});
}

ValueId prelu(LayerBuilder& layer) {
  const Shape shape = layer.shape(layer.input());
  Shape slopes = shape;
  for (const int64_t axis : layer.settings().sizes("shared_axes"))
    slopes[layer.axis(axis, shape)] = 1;
  return layer.compute(
      [](const Tensors& x, const Tensors& w) {
        return x[0].relu().addcmul(w[0], x[0].clamp_max(0));
      },
      {layer.input()}, layer.weights({{"alpha", slopes}}), shape);
}

}  // namespace

Activation read_activation(Settings& settings, const std::string& key,
                           const std::string& fallback) {
  // To Keras, None means no activation at all.
  const std::optional<Activation> found =
      find_activation(settings.nested(key, settings.is_null(key) ? "linear" : fallback));
  if (!found) throw settings.unsupported(key);
  return *found;
}

ActivationNode::ActivationNode(const Activation& activation)
    : Function([apply = activation.apply](const Tensors& inputs, const Tensors&) {
        return Tensors{apply(inputs[0])};
      }),
      activation_(activation) {}

at::Tensor mask_scores(const at::Tensor& scores, const at::Tensor& hidden) {
  constexpr double kLowestHalf = -65504;
  return scores.masked_fill(hidden, scores.scalar_type() == at::kHalf ? kLowestHalf : -1e9);
}

ValueId emit_activation(LayerBuilder& layer, ValueId input) {
  return emit(layer, read_activation(layer.settings(), "activation", "linear"), input);
}

layers::Kinds layers::activations() {
  const auto of = [](Activation (*read)(Settings&)) {
    return [=](LayerBuilder& layer) { return emit(layer, read(layer.settings()), layer.input()); };
  };
  static const std::string names = [] {
    std::string text;
    for (const auto& [name, function] : functions()) text += fmt::format("`{}`, ", name);
    return text + "or an activation layer without weights. Any layer's `activation` takes these.";
  }();
  return {
      {"Activation", [](LayerBuilder& layer) { return emit_activation(layer, layer.input()); },
       Masks::keep, names},
      {"ELU", of(elu), Masks::keep},
      {"LeakyReLU", of(leaky_relu), Masks::keep},
      {"PReLU", prelu, Masks::keep},
      {"ReLU", of(relu), Masks::keep},
      {"Softmax", softmax, Masks::keep},
  };
}

}  // namespace abreast::engine
