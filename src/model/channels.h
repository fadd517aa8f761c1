#pragma once

#include <ATen/core/Tensor.h>

// Passes over tensors of shape (outer, channels, inner), with a vector's value for each channel. On
// a CPU each is one pass of our own.
namespace abreast {

// A tensor less a vector, which may be undefined.
struct Shifted {
  at::Tensor values;
  at::Tensor shift;
};

// Two rows: the sums of u, and of u v.
at::Tensor channel_sums(const Shifted& u, const Shifted& v);

// x slope + shift, plus extra factor if those are defined.
at::Tensor map_channels(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift,
                        const at::Tensor& extra = {}, const at::Tensor& factor = {});

}  // namespace abreast
