#include "train/layers/window.h"

#include <ATen/ops/constant_pad_nd.h>

namespace abreast::engine {

Image::Image(LayerBuilder& layer, int64_t rank)
    : channels_first_(layer.settings().text("data_format", "") == "channels_first"),
      extent_(layer.shape(layer.input(1))),
      channels_(channels_first_ ? extent_.front() : extent_.back()) {
  layer.settings().allow_only("data_format", {R"("channels_last")", R"("channels_first")"});
  if (std::ssize(extent_) != rank + 1) throw layer.cannot_take(layer.inputs());
  extent_.erase(channels_first_ ? extent_.begin() : extent_.end() - 1);
}

Shape Image::shape_of(Shape extent, int64_t channels) const {
  extent.insert(channels_first_ ? extent.begin() : extent.end(), channels);
  return extent;
}

Shape Image::for_each_axis(LayerBuilder& layer, const std::string& key,
                           const Shape& fallback) const {
  Shape sizes = layer.settings().sizes(key);
  if (sizes.empty()) sizes = fallback;
  if (sizes.size() == 1) sizes.resize(rank(), int64_t{sizes[0]});
  if (std::ssize(sizes) != rank() || std::ranges::min(sizes) < 1)
    throw layer.settings().unsupported(key);
  return sizes;
}

at::Tensor Margins::apply(const at::Tensor& x, double value) const {
  Shape last_first;
  for (size_t axis = before.size(); axis-- > 0;) {
    last_first.insert(last_first.end(), {before[axis], after[axis]});
  }
  const bool is_none = std::ranges::count(last_first, 0) == std::ssize(last_first);
  return is_none ? x : at::constant_pad_nd(x, last_first, value);
}

Margins Window::margins(LayerBuilder& layer, const Shape& extent) const {
  const std::string padding = layer.settings().text("padding", "valid");
  Margins margins{Shape(extent.size()), Shape(extent.size())};
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    if (padding == "same") {  // an odd cell goes after
      const int64_t reach =
          (divide_up(extent[axis], strides[axis]) - 1) * strides[axis] + span(axis);
      const int64_t total = std::max<int64_t>(0, reach - extent[axis]);
      margins.before[axis] = total / 2;
      margins.after[axis] = total - total / 2;
    } else if (padding == "causal" && extent.size() == 1) {
      margins.before[axis] = span(axis) - 1;
    } else if (padding != "valid") {
      throw layer.settings().unsupported("padding");
    }
  }
  return margins;
}

Shape Window::extent_after(const Shape& extent, const Margins& margins) const {
  Shape after(extent.size());
  for (size_t axis = 0; axis < extent.size(); ++axis) {
    const int64_t room = margins.before[axis] + extent[axis] + margins.after[axis] - span(axis);
    after[axis] = room < 0 ? 0 : room / strides[axis] + 1;
  }
  return after;
}

}  // namespace abreast::engine
