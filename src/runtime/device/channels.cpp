#include "runtime/device/channels.h"

#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/stack.h>

#include "kernels/channels.h"
#include "runtime/device/threads.h"

namespace abreast::engine {
namespace {

at::Tensor centered(const Shifted& x) {
  return x.shift.defined() ? x.values.sub(x.shift.unsqueeze(1)) : x.values;
}

at::Tensor affine(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift) {
  return shift.defined() ? shift.unsqueeze(1).addcmul(centered(x), slope.unsqueeze(1))
                         : centered(x).mul(slope.unsqueeze(1));
}

at::Tensor gated(const at::Tensor& value, const Shifted& x,
                 const std::optional<Rectifier>& rectifier) {
  if (!rectifier) return value;
  return value.where(affine(x, rectifier->slope, rectifier->shift).gt(0),
                     value.mul(rectifier->leak));
}

// Keeps contiguous copies for as long as a kernel reads them.
class Arrays {
 public:
  Arrays(const at::Tensor& like, const at::Tensor& mask) : like_(like), mask_(of(mask)) {}

  const float* of(const at::Tensor& tensor) {
    return tensor.defined() ? kept_.emplace_back(tensor.contiguous()).const_data_ptr<float>()
                            : nullptr;
  }
  const float* or_zeros(const at::Tensor& vector) {
    return of(vector.defined() ? vector : like_.new_zeros({like_.size(1)}));
  }

  kernels::Rectifier of(const std::optional<Rectifier>& rectifier) {
    if (!rectifier) return {};
    return {static_cast<float>(rectifier->leak), of(rectifier->slope), or_zeros(rectifier->shift)};
  }

  void in_parts(const std::function<void(const kernels::Channels&)>& work) const {
    // Threads must not share a line of the cache, nor start for a trifle.
    const int64_t least =
        std::max(divide_up(16, like_.size(2)), divide_up(1 << 14, like_.size(0) * like_.size(2)));
    Parts(like_.size(1), least).run([&](int64_t, Range own) {
      work({like_.size(0), like_.size(1), like_.size(2), mask_, own});
    });
  }

 private:
  const at::Tensor& like_;
  std::vector<at::Tensor> kept_;
  const float* mask_;
};

at::Tensor map_on_cpu(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift,
                      const at::Tensor& extra, const at::Tensor& factor,
                      const std::optional<Rectifier>& rectifier, double last_leak = 1) {
  at::Tensor out = x.values.new_empty(x.values.sizes());
  Arrays arrays(out, x.mask);
  const kernels::ChannelMap given{
      arrays.of(x.values),    arrays.or_zeros(x.shift), arrays.of(slope),
      arrays.or_zeros(shift), arrays.of(extra),         arrays.of(factor),
      out.data_ptr<float>(),  arrays.of(rectifier),     static_cast<float>(last_leak)};
  arrays.in_parts([&](const kernels::Channels& shape) { kernels::map_channels(shape, given); });
  return out;
}

}  // namespace

at::Tensor channel_sums(const Shifted& u, const Shifted& v,
                        const std::optional<Rectifier>& rectifier) {
  const at::Tensor& x = u.values;
  if (!x.is_cpu()) {
    const at::Tensor first =
        gated(u.mask.defined() ? centered(u).mul(u.mask) : centered(u), v, rectifier);
    return at::stack(
        {first.sum(at::IntArrayRef{0, 2}), first.mul(centered(v)).sum(at::IntArrayRef{0, 2})});
  }
  at::Tensor sums = x.new_empty({2, x.size(1)});
  Arrays arrays(x, u.mask);
  const kernels::ChannelSums given{arrays.of(x),           arrays.or_zeros(u.shift),
                                   arrays.of(v.values),    arrays.or_zeros(v.shift),
                                   sums.data_ptr<float>(), sums.data_ptr<float>() + x.size(1),
                                   arrays.of(rectifier)};
  arrays.in_parts([&](const kernels::Channels& shape) { kernels::sum_channels(shape, given); });
  return sums;
}

// Deviations from a guess at the mean need only one pass, and do not cancel as squares would.
at::Tensor channel_moments(const at::Tensor& x, const at::Tensor& mask) {
  const at::Tensor count = mask.defined() ? mask.sum().expand({x.size(1)})
                                          : x.new_full({x.size(1)}, x.size(0) * x.size(2));
  const at::Tensor divisor = mask.defined() ? count.clamp_min(1) : count;
  const at::Tensor some = mask.defined() ? x : x.narrow(0, 0, divide_up(x.size(0), 8));
  const at::Tensor guess = channel_sums({some, {}, mask}, {some})[0];
  mask.defined() ? guess.div_(divisor) : guess.div_(some.size(0) * x.size(2));
  const Shifted deviations{x, guess, mask};
  const at::Tensor sums = channel_sums(deviations, deviations);
  const at::Tensor error = sums[0].div(divisor);
  return at::stack({count, guess.add(error), sums[1].addcmul(sums[0], error, -1).clamp_min_(0)});
}

at::Tensor map_channels(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift,
                        const std::optional<Rectifier>& rectifier) {
  return x.values.is_cpu() ? map_on_cpu(x, slope, shift, {}, {}, rectifier)
                           : gated(affine(x, slope, shift), x, rectifier);
}

at::Tensor map_with_residual(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift,
                             const at::Tensor& residual, double leak) {
  return x.values.is_cpu()
             ? map_on_cpu(x, slope, shift, residual, slope.new_ones(slope.sizes()), {}, leak)
             : at::leaky_relu(affine(x, slope, shift).add_(residual), leak);
}

at::Tensor map_gradient(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift,
                        const at::Tensor& dy, const at::Tensor& factor,
                        const std::optional<Rectifier>& rectifier) {
  if (x.values.is_cpu()) return map_on_cpu(x, slope, shift, dy, factor, rectifier);
  const at::Tensor out = affine(x, slope, shift);
  if (x.mask.defined()) out.mul_(x.mask);
  return out.addcmul_(gated(dy, x, rectifier), factor.unsqueeze(1));
}

}  // namespace abreast::engine
