#include <ATen/ops/avg_pool1d.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/avg_pool3d.h>
#include <ATen/ops/max_pool1d_with_indices.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/max_pool3d.h>
#include <ATen/ops/ones_like.h>

#include <numeric>

#include "train/layers/layers.h"
#include "train/layers/window.h"

namespace abreast::engine::layers {
namespace {

at::Tensor largest(X x, const Window& window) {
  if (x.dim() == 3) return std::get<0>(at::max_pool1d_with_indices(x, window.size, window.strides));
  if (x.dim() == 4) return at::max_pool2d(x, window.size, window.strides);
  return at::max_pool3d(x, window.size, window.strides);
}

at::Tensor average(X x, const Window& window) {
  if (x.dim() == 3) return at::avg_pool1d(x, window.size, window.strides);
  if (x.dim() == 4) return at::avg_pool2d(x, window.size, window.strides);
  return at::avg_pool3d(x, window.size, window.strides);
}

ValueId pool(LayerBuilder& layer, int64_t rank, bool is_max) {
  const Image image(layer, rank);
  Window window;
  window.size = image.for_each_axis(layer, "pool_size", {2});
  window.strides = image.for_each_axis(layer, "strides", window.size);
  window.dilation.resize(rank, 1);
  const Margins margins = window.margins(layer, image.extent());
  const auto pooled = [=](X x) {
    if (is_max) return largest(margins.apply(x, -INFINITY), window);
    const at::Tensor padded = margins.apply(x);
    if (padded.is_same(x)) return average(x, window);
    // The padding does not count.
    const at::Tensor ones = at::ones_like(x.slice(0, 0, 1).slice(1, 0, 1));
    return average(padded, window).div(average(margins.apply(ones), window));
  };
  return layer.map([=](X x) { return image.from_torch(pooled(image.to_torch(x))); }, layer.input());
}

ValueId pool_all(LayerBuilder& layer, int64_t rank, bool is_max) {
  const Image image(layer, rank);
  const bool keeps_axes = layer.settings().flag("keepdims", false);
  Shape axes(rank);
  std::iota(axes.begin(), axes.end(), 2);
  LayerBuilder::Values inputs = layer.inputs();
  if (rank == 1 && !is_max && layer.mask()) inputs.push_back(*layer.mask());
  const auto pooled = [=](X x, const Tensors& given) {
    if (is_max) return x.amax(axes, /*keepdim=*/true);
    if (given.size() == 1) return x.mean(axes, /*keepdim=*/true);
    const at::Tensor mask = given[1].unsqueeze(1);
    // Keras gives NaN for a sample that is all padding.
    return x.mul(mask).sum(axes, true).div(mask.sum(axes, true).clamp_min(1));
  };
  const auto body = [=](const Tensors& x) {
    const at::Tensor y = pooled(image.to_torch(x[0]), x);
    return keeps_axes ? image.from_torch(y) : y.flatten(1);
  };
  return layer.combine(body, inputs);
}

}  // namespace

Kinds pooling() {
  Kinds kinds;
  for (const int64_t rank : {1, 2, 3}) {
    for (const bool is_max : {false, true}) {
      const std::string name = fmt::format("{}Pooling{}D", is_max ? "Max" : "Average", rank);
      kinds.push_back({name, [=](LayerBuilder& layer) { return pool(layer, rank, is_max); }});
      kinds.push_back(
          {"Global" + name, [=](LayerBuilder& layer) { return pool_all(layer, rank, is_max); }});
    }
  }
  return kinds;
}

}  // namespace abreast::engine::layers
