// The layers that scale and shift each sample on its own.

#include <ATen/ops/group_norm.h>
#include <ATen/ops/layer_norm.h>

#include "train/layers/constant.h"
#include "train/layers/layers.h"

namespace abreast::engine::layers {
namespace {

// Some axes of a sample.
struct Part {
  Part(const Shape& whole, const Shape& chosen) : among_ones(whole.size(), 1) {
    for (const int64_t axis : chosen) {
      sizes.push_back(among_ones[axis] = whole[axis]);
      from.push_back(axis + 1);
      last.push_back(std::ssize(last) - std::ssize(chosen));
    }
  }

  Shape sizes;
  Shape among_ones;
  Shape from;  // where they are in a batch
  Shape last;  // as many at the end
};

// Declares gamma and beta, each if it is wanted, and calls normalize(x, gamma, beta).
ValueId with_gamma_and_beta(LayerBuilder& layer, const Shape& shape,
                            const std::function<at::Tensor(X, X, X)>& normalize) {
  const bool scales = layer.settings().flag("scale", true);
  const bool centers = layer.settings().flag("center", true);
  const auto body = [=](const Tensors& x, const Tensors& w) {
    return normalize(x[0], scales ? w.front() : at::Tensor(), centers ? w.back() : at::Tensor());
  };
  return layer.compute(
      body, layer.inputs(),
      layer.weights({{"gamma", shape, "ones", scales}, {"beta", shape, "zeros", centers}}),
      layer.shape(layer.input()));
}

ValueId layer_normalization(LayerBuilder& layer) {
  const Shape shape = layer.shape(layer.input(1));
  const Part part(shape, layer.axes(shape));
  const double epsilon = layer.settings().number("epsilon", 1e-3);
  layer.settings().allow_only("rms_scaling", {"false"});
  return with_gamma_and_beta(layer, part.sizes, [=](X x, X gamma, X beta) {
    return at::layer_norm(x.movedim(part.from, part.last), part.sizes, gamma, beta, epsilon)
        .movedim(part.last, part.from);
  });
}

ValueId group_normalization(LayerBuilder& layer) {
  const Shape shape = layer.shape(layer.input(1));
  const int64_t axis = layer.axis(shape);
  const double epsilon = layer.settings().number("epsilon", 1e-3);
  int64_t groups = layer.settings().integer("groups", 32);
  if (groups == -1) groups = shape[axis];
  if (groups < 1 || shape[axis] % groups != 0) throw layer.settings().unsupported("groups");
  if (layer.mask() && layer.use().for_keras_2)
    throw layer.error("Keras 3 would ignore its mask, and Keras 2 not");
  return with_gamma_and_beta(layer, {shape[axis]}, [=](X x, X gamma, X beta) {
    // LibTorch's backward pass needs gamma if there is beta.
    const at::Tensor scale = gamma.defined() ? gamma : x.new_ones({shape[axis]});
    return at::group_norm(x.movedim(axis + 1, 1).contiguous(), groups, scale, beta, epsilon)
        .movedim(1, axis + 1);
  });
}

ValueId unit_normalization(LayerBuilder& layer) {
  const Shape shape = layer.shape(layer.input(1));
  const Shape axes = Part(shape, layer.axes(shape)).from;
  return layer.map([=](X x) { return x.div(x.square().sum(axes, true).clamp_min(1e-14).sqrt()); },
                   layer.input());
}

Constant read_constant(LayerBuilder& layer, const std::string& key, double fallback) {
  const auto [shape, values] = layer.settings().numbers(key);
  return {shape, values.empty() ? std::vector{fallback} : values};
}

ValueId normalization(LayerBuilder& layer) {
  Settings& settings = layer.settings();
  const Shape shape = layer.shape(layer.input());
  const Part part(shape, settings.is_null("axis") ? Shape() : layer.axes(shape));
  const auto normalize = [=, inverts = settings.flag("invert", false)](X x, X mean, X variance) {
    const auto spread = [&](X given) { return given.expand(part.sizes).reshape(part.among_ones); };
    const at::Tensor deviation = spread(variance).sqrt().clamp_min(1e-7);
    return inverts ? spread(mean).addcmul(x, deviation) : x.sub(spread(mean)).div(deviation);
  };
  if (settings.has("mean")) {
    const Constant mean = read_constant(layer, "mean", 0);
    const Constant variance = read_constant(layer, "variance", 1);
    return layer.map([=](X x) { return normalize(x, mean.beside(x), variance.beside(x)); },
                     layer.input());
  }
  const auto fixed = [](const char* name, const Shape& sizes, const char* start) {
    return WeightSpec{
        .name = name, .shape = sizes, .start = start, .role = Parameter::Role::frozen};
  };
  const auto weights =
      layer.weights({fixed("mean", part.sizes, "zeros"), fixed("variance", part.sizes, "ones"),
                     fixed("count", {}, "zeros")});
  return layer.compute(
      [=](const Tensors& x, const Tensors& w) { return normalize(x[0], w[0], w[1]); },
      layer.inputs(), weights, shape);
}

ValueId rescaling(LayerBuilder& layer) {
  const Constant scale = read_constant(layer, "scale", 1);
  const Constant offset = read_constant(layer, "offset", 0);
  return layer.map([=](X x) { return offset.beside(x).addcmul(x, scale.beside(x)); },
                   layer.input());
}

ValueId activity_regularization(LayerBuilder& layer) {
  layer.penalize(layer.input(),
                 {layer.settings().number("l1", 0), layer.settings().number("l2", 0)});
  layer.settings().skip({"activity_regularizer"});
  return layer.input();
}

}  // namespace

Kinds normalizations() {
  return {
      {"ActivityRegularization", activity_regularization, Masks::keep},
      {"GroupNormalization", group_normalization, Masks::keep},
      {"LayerNormalization", layer_normalization, Masks::keep, "Not `rms_scaling`"},
      {"Normalization", normalization, Masks::keep, "It must have been adapted in Keras"},
      {"Rescaling", rescaling, Masks::keep},
      {"UnitNormalization", unit_normalization, Masks::keep},
  };
}

}  // namespace abreast::engine::layers
