#include <ATen/ops/convolution.h>

#include "train/layers/activation.h"
#include "train/layers/conv_operation.h"
#include "train/layers/layers.h"
#include "train/layers/window.h"

namespace abreast::engine::layers {
namespace {

// From Keras' (sizes..., a, b) to LibTorch's (b, a, sizes...).
at::Tensor torch_kernel(X kernel) {
  return kernel.movedim(at::IntArrayRef{-1, -2}, at::IntArrayRef{0, 1});
}

at::Tensor last_if(bool is_present, const Tensors& weights) {
  return is_present ? weights.back() : at::Tensor();
}

// What all convolutions share.
struct Slide {
  Slide(LayerBuilder& layer, int64_t rank)
      : image(layer, rank), has_bias(layer.settings().flag("use_bias", true)) {
    window.size = image.for_each_axis(layer, "kernel_size", {});
    window.strides = image.for_each_axis(layer, "strides", {1});
    window.dilation = image.for_each_axis(layer, "dilation_rate", {1});
    margins = window.margins(layer, image.extent());
  }

  Shape kernel_shape(int64_t a, int64_t b) const {
    Shape shape = window.size;
    shape.insert(shape.end(), {a, b});
    return shape;
  }

  Shape output_shape(int64_t channels) const {
    return image.shape_of(window.extent_after(image.extent(), margins), channels);
  }

  // LibTorch pads without a copy, but only both sides alike.
  at::Tensor convolve(X x, X kernel, X bias, int64_t groups) const {
    const bool is_even = margins.before == margins.after;
    const Shape none(image.rank());
    const at::Tensor input = image.to_torch(x);
    return image.from_torch(at::convolution(
        is_even ? input : margins.apply(input), torch_kernel(kernel), bias, window.strides,
        is_even ? margins.before : none, window.dilation, /*transposed=*/false, none, groups));
  }

  at::Tensor convolve_each_channel(X x, X kernel, X bias) const {
    return convolve(x, kernel.flatten(-2).unsqueeze(-2), bias, image.channels());
  }

  Image image;
  bool has_bias;
  Window window;
  Margins margins;
};

ValueId convolution(LayerBuilder& layer, int64_t rank) {
  const Slide slide(layer, rank);
  const int64_t filters = layer.settings().positive("filters");
  const int64_t groups = layer.settings().integer("groups", 1);
  if (groups < 1 || filters % groups != 0 || slide.image.channels() % groups != 0) {
    throw layer.settings().unsupported("groups");
  }
  const auto weights = layer.weights(
      {{"kernel", slide.kernel_shape(slide.image.channels() / groups, filters), "glorot_uniform"},
       {"bias", {filters}, "zeros", slide.has_bias}});
  const auto body = [=](const Tensors& x, const Tensors& w) {
    return slide.convolve(x[0], w[0], last_if(slide.has_bias, w), groups);
  };
  if (rank > 2 || groups > 1 || slide.image.has_channels_first() ||
      std::ranges::max(slide.window.dilation) > 1)
    return layer.compute(body, layer.inputs(), weights, slide.output_shape(filters));
  const auto sliding = std::make_shared<ConvOperation>(
      ConvOperation::Form{slide.window.strides, slide.margins.before, slide.margins.after},
      [=](const Tensors& x, const Tensors& w) { return Tensors{body(x, w)}; });
  return layer.emit_with_lora(sliding, weights, slide.output_shape(filters));
}

ValueId depthwise(LayerBuilder& layer, int64_t rank) {
  const Slide slide(layer, rank);
  const int64_t multiplier = layer.settings().positive("depth_multiplier");
  const int64_t channels = slide.image.channels();
  const auto weights = layer.weights(
      {{"kernel", slide.kernel_shape(channels, multiplier), "glorot_uniform", true, "depthwise"},
       {"bias", {channels * multiplier}, "zeros", slide.has_bias}});
  const auto body = [=](const Tensors& x, const Tensors& w) {
    return slide.convolve_each_channel(x[0], w[0], last_if(slide.has_bias, w));
  };
  return layer.compute(body, layer.inputs(), weights, slide.output_shape(channels * multiplier));
}

ValueId separable(LayerBuilder& layer, int64_t rank) {
  const Slide slide(layer, rank);
  const int64_t multiplier = layer.settings().positive("depth_multiplier");
  const int64_t filters = layer.settings().positive("filters");
  const int64_t channels = slide.image.channels();
  Slide pointwise = slide;
  pointwise.window = {Shape(rank, 1), Shape(rank, 1), Shape(rank, 1)};
  pointwise.margins = {Shape(rank), Shape(rank)};
  const auto weights =
      layer.weights({{"depthwise_kernel", slide.kernel_shape(channels, multiplier),
                      "glorot_uniform", true, "depthwise"},
                     {"pointwise_kernel", pointwise.kernel_shape(channels * multiplier, filters),
                      "glorot_uniform", true, "pointwise"},
                     {"bias", {filters}, "zeros", slide.has_bias}});
  const auto body = [=](const Tensors& x, const Tensors& w) {
    return pointwise.convolve(slide.convolve_each_channel(x[0], w[0], {}), w[1],
                              last_if(slide.has_bias, w), 1);
  };
  return layer.compute(body, layer.inputs(), weights, slide.output_shape(filters));
}

// What to add to the whole spread of a transposed convolution, or take off it.
Margins transposed_margins(LayerBuilder& layer, const Window& window) {
  const bool is_same = layer.settings().text("padding", "valid") == "same";
  layer.settings().allow_only("padding", {R"("valid")", R"("same")"});
  Shape extra = layer.settings().sizes("output_padding");
  if (extra.size() == 1) extra.resize(window.size.size(), int64_t{extra[0]});
  if (!extra.empty() && (extra.size() != window.size.size() || std::ranges::min(extra) < 0)) {
    throw layer.settings().unsupported("output_padding");
  }
  Margins margins;
  for (size_t axis = 0; axis < window.size.size(); ++axis) {
    const int64_t span = window.span(axis);
    const int64_t beyond = window.strides[axis] - span;
    int64_t total = extra.empty() ? std::max<int64_t>(0, beyond) : extra[axis];
    if (is_same) total = extra.empty() ? beyond : extra[axis] - span / 2 * 2;
    margins.before.push_back(is_same ? std::min<int64_t>(0, total / 2 + (total > 0 ? total % 2 : 0))
                                     : 0);
    margins.after.push_back(total - margins.before.back());
  }
  return margins;
}

ValueId transposed(LayerBuilder& layer, int64_t rank) {
  const Slide slide(layer, rank);
  const int64_t filters = layer.settings().positive("filters");
  layer.settings().allow_only("groups", {"1"});
  const Margins margins = transposed_margins(layer, slide.window);
  Shape extent = slide.image.extent();
  for (int64_t axis = 0; axis < rank; ++axis) {
    extent[axis] = (extent[axis] - 1) * slide.window.strides[axis] + slide.window.span(axis) +
                   margins.before[axis] + margins.after[axis];
  }
  const auto weights = layer.weights(
      {{"kernel", slide.kernel_shape(filters, slide.image.channels()), "glorot_uniform"},
       {"bias", {filters}, "zeros", slide.has_bias}});
  const auto body = [=, bias_shape = slide.image.shape_of(Shape(rank, 1), filters)](
                        const Tensors& x, const Tensors& w) {
    const Shape none(rank);
    const at::Tensor spread =
        at::convolution(slide.image.to_torch(x[0]), torch_kernel(w[0]), {}, slide.window.strides,
                        none, slide.window.dilation, /*transposed=*/true, none, /*groups=*/1);
    const at::Tensor y = slide.image.from_torch(margins.apply(spread));
    return slide.has_bias ? y.add(w[1].view(bias_shape)) : y;
  };
  return layer.compute(body, layer.inputs(), weights, slide.image.shape_of(extent, filters));
}

}  // namespace

Kinds convolutions() {
  Kinds kinds;
  const auto add = [&](const char* before, const char* after, int64_t most_rank, auto build) {
    for (int64_t rank = 1; rank <= most_rank; ++rank) {
      kinds.push_back({fmt::format("{}Conv{}D{}", before, rank, after), [=](LayerBuilder& layer) {
                         return emit_activation(layer, build(layer, rank));
                       }});
    }
  };
  add("", "", 3, convolution);
  add("", "Transpose", 3, transposed);
  add("Depthwise", "", 2, depthwise);
  add("Separable", "", 2, separable);
  return kinds;
}

}  // namespace abreast::engine::layers
