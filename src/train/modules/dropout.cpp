#include "train/modules/dropout.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/dropout_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/native_dropout_backward.h>

#include <cmath>

#include "train/layers/hash.h"
#include "train/modules/rows.h"

namespace abreast::engine {
namespace {

bool drops_some(const at::Tensor& x, double rate, bool training) {
  return training && rate > 0 && rate < 1 && is_ordinary(x) && x.is_floating_point() && x.dim() > 0;
}

// Multiply-add hashing, after Dietzfelbinger (1996), with random numbers for each line along the
// last axis and for each column. Only two passes are over the whole mask.
at::Tensor kept_elements(const at::Tensor& x, double rate) {
  const int64_t columns = x.size(-1);
  const int64_t lines = x.numel() / columns;
  const auto key = static_cast<int32_t>(draw_key().bits(0));
  const at::Tensor bits =
      mix_bits(at::arange(2 * lines + columns, x.options().dtype(at::kInt)).bitwise_xor_(key));
  Shape by_line = x.sizes().vec();
  by_line.back() = 1;
  at::Tensor offsets = bits.narrow(0, 0, lines).view(by_line);
  const at::Tensor factors = bits.narrow(0, lines, lines).view(by_line).bitwise_or(1);
  const std::optional<sharding::Placement> placement = sharding::placement_of(x);
  if (placement && placement->axis + 1 < x.dim() && !sharding::is_whole(x))
    offsets =
        sharding::from_local(sharding::local_rows(offsets, *placement, "dropout"), *placement);
  const auto least = static_cast<int64_t>(std::ldexp(rate, 32)) + INT32_MIN;
  return offsets.addcmul(factors, bits.narrow(0, 2 * lines, columns)).ge(least);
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
