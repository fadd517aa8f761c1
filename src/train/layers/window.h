#pragma once

#include "train/layers/layer_builder.h"

namespace abreast::engine {

// A layer's input as channels over one to three axes of space or time.
class Image {
 public:
  Image(LayerBuilder& layer, int64_t rank);

  int64_t rank() const { return std::ssize(extent_); }
  const Shape& extent() const { return extent_; }
  int64_t channels() const { return channels_; }
  bool has_channels_first() const { return channels_first_; }
  // The shape of a sample in the layer's own format.
  Shape shape_of(Shape extent, int64_t channels) const;

  // Views with the channels first, as LibTorch counts axes, and back. Memory stays as it is.
  at::Tensor to_torch(const at::Tensor& x) const { return channels_first_ ? x : x.movedim(-1, 1); }
  at::Tensor from_torch(const at::Tensor& x) const {
    return channels_first_ ? x : x.movedim(1, -1);
  }

  // An option with one positive number for all axes, or one for each.
  Shape for_each_axis(LayerBuilder& layer, const std::string& key, const Shape& fallback) const;

 private:
  bool channels_first_;
  Shape extent_;
  int64_t channels_;
};

// Cells to add before and after each axis, or to take off if negative.
struct Margins {
  Shape before;
  Shape after;

  // `x` has its channels first.
  at::Tensor apply(const at::Tensor& x, double value = 0) const;
};

// How a kernel slides over an image.
struct Window {
  Shape size;
  Shape strides;
  Shape dilation;

  int64_t span(size_t axis) const { return (size[axis] - 1) * dilation[axis] + 1; }
  // For the layer's "padding" option.
  Margins margins(LayerBuilder& layer, const Shape& extent) const;
  Shape extent_after(const Shape& extent, const Margins& margins) const;
};

}  // namespace abreast::engine
