#pragma once

#include <ATen/core/Tensor.h>

// Passes over tensors of shape (outer, channels, inner), with a vector's value for each channel. On
// a CPU each is one pass of our own.
namespace abreast::engine {

// A tensor less a vector, which may be undefined.
struct Shifted {
  at::Tensor values;
  at::Tensor shift;
  at::Tensor mask;  // (outer, 1, 1), if rows with a 0 are to count for nothing
};

// A ReLU, maybe leaky, that follows a Shifted times `slope`, plus `shift`. The inner size must
// be 1.
struct Rectifier {
  double leak = 0;
  at::Tensor slope;
  at::Tensor shift;  // may be undefined
};

// Two rows: the sums of u, and of u v. With a rectifier of v, u is first taken back through it.
at::Tensor channel_sums(const Shifted& u, const Shifted& v,
                        const std::optional<Rectifier>& rectifier = {});

// Three rows: the count, the mean and the sum of the squared deviations. The mask may be undefined.
at::Tensor channel_moments(const at::Tensor& x, const at::Tensor& mask);

// x slope + shift, and then the rectifier.
at::Tensor map_channels(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift,
                        const std::optional<Rectifier>& rectifier = {});
// x slope + shift + residual, and then a ReLU with that leak. The inner size must be 1.
at::Tensor map_with_residual(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift,
                             const at::Tensor& residual, double leak);
// x slope + shift where x is not masked, plus `factor` times what the rectifier of x leaves of dy.
at::Tensor map_gradient(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift,
                        const at::Tensor& dy, const at::Tensor& factor,
                        const std::optional<Rectifier>& rectifier);

}  // namespace abreast::engine
