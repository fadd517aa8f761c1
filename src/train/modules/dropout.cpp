#include "train/modules/dropout.h"

#include <ATen/ops/dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/native_dropout_backward.h>

#include "train/modules/random_bits.h"
#include "train/modules/rows.h"

namespace abreast::engine {
namespace {

bool drops_some(const at::Tensor& x, double rate, bool training) {
  return training && rate > 0 && rate < 1 && is_ordinary(x) && x.is_floating_point() && x.dim() > 0;
}

// The rows of the random bits are the lines along the last axis.
at::Tensor kept_elements(const at::Tensor& x, double rate) {
  const RandomBits bits(draw_key(), x.numel() / x.size(-1), x.size(-1), x.device());
  Shape by_line = x.sizes().vec();
  by_line.back() = 1;
  at::Tensor offsets = bits.offsets.view(by_line);
  const std::optional<sharding::Placement> placement = sharding::placement_of(x);
  if (placement && placement->axis + 1 < x.dim() && !sharding::is_whole(x))
    offsets =
        sharding::from_local(sharding::local_rows(offsets, *placement, "dropout"), *placement);
  return offsets.addcmul(bits.factors.view(by_line), bits.draws).ge(threshold_for(rate));
}

}  // namespace

// That operator multiplies by a mask and a factor in one pass.
at::Tensor keyed_dropout(const at::Tensor& x, double rate, bool training) {
  if (!drops_some(x, rate, training))
    return at::compositeimplicitautograd::dropout(x, rate, training);
  return at::native_dropout_backward(x, kept_elements(x, rate), 1 / (1 - rate));
}

at::Tensor& keyed_dropout_in_place(at::Tensor& x, double rate, bool training) {
  if (!drops_some(x, rate, training))
    return at::compositeimplicitautograd::dropout_(x, rate, training);
  return x.mul_(kept_elements(x, rate)).mul_(1 / (1 - rate));
}

}  // namespace abreast::engine
