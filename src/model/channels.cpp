#include "model/channels.h"

#include <ATen/ops/stack.h>

#include "kernels/channels.h"
#include "model/threads.h"

namespace abreast {
namespace {

at::Tensor centered(const Shifted& x) {
  return x.shift.defined() ? x.values.sub(x.shift.unsqueeze(1)) : x.values;
}

// Keeps contiguous copies for as long as a kernel reads them.
class Arrays {
 public:
  explicit Arrays(const at::Tensor& like) : like_(like) {}

  const float* of(const at::Tensor& tensor) {
    return tensor.defined() ? kept_.emplace_back(tensor.contiguous()).const_data_ptr<float>()
                            : nullptr;
  }
  const float* or_zeros(const at::Tensor& vector) {
    return of(vector.defined() ? vector : like_.new_zeros({like_.size(1)}));
  }

  void in_parts(const std::function<void(const kernels::Channels&)>& work) const {
    // Threads must not share a line of the cache, nor start for a trifle.
    const int64_t least =
        std::max(divide_up(16, like_.size(2)), divide_up(1 << 14, like_.size(0) * like_.size(2)));
    Parts(like_.size(1), least).run([&](int64_t, Range own) {
      work({like_.size(0), like_.size(1), like_.size(2), own});
    });
  }

 private:
  const at::Tensor& like_;
  std::vector<at::Tensor> kept_;
};

}  // namespace

at::Tensor channel_sums(const Shifted& u, const Shifted& v) {
  const at::Tensor& x = u.values;
  if (!x.is_cpu()) {
    const at::Tensor first = centered(u);
    return at::stack(
        {first.sum(at::IntArrayRef{0, 2}), first.mul(centered(v)).sum(at::IntArrayRef{0, 2})});
  }
  at::Tensor sums = x.new_empty({2, x.size(1)});
  Arrays arrays(x);
  const kernels::ChannelSums given{arrays.of(x),           arrays.or_zeros(u.shift),
                                   arrays.of(v.values),    arrays.or_zeros(v.shift),
                                   sums.data_ptr<float>(), sums.data_ptr<float>() + x.size(1)};
  arrays.in_parts([&](const kernels::Channels& shape) { kernels::sum_channels(shape, given); });
  return sums;
}

at::Tensor map_channels(const Shifted& x, const at::Tensor& slope, const at::Tensor& shift,
                        const at::Tensor& extra, const at::Tensor& factor) {
  if (!x.values.is_cpu()) {
    at::Tensor out = shift.defined() ? shift.unsqueeze(1).addcmul(centered(x), slope.unsqueeze(1))
                                     : centered(x).mul(slope.unsqueeze(1));
    return extra.defined() ? out.addcmul_(extra, factor.unsqueeze(1)) : out;
  }
  at::Tensor out = x.values.new_empty(x.values.sizes());
  Arrays arrays(out);
  const kernels::ChannelMap given{
      arrays.of(x.values), arrays.or_zeros(x.shift), arrays.of(slope),     arrays.or_zeros(shift),
      arrays.of(extra),    arrays.of(factor),        out.data_ptr<float>()};
  arrays.in_parts([&](const kernels::Channels& shape) { kernels::map_channels(shape, given); });
  return out;
}

}  // namespace abreast
