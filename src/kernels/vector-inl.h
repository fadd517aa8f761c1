// The vector type that all kernels work in.

// Highway includes this file once for each instruction set.
#if defined(ABREAST_KERNELS_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ABREAST_KERNELS_VECTOR_INL_H
#undef ABREAST_KERNELS_VECTOR_INL_H
#else
#define ABREAST_KERNELS_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kColumnMultiple>;
using Vector = hn::Vec<Floats>;
inline constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(Floats{}));

// Highway's Exp and Tanh clamp their argument, which would hide a NaN from the loss.
HWY_INLINE Vector unless_nan(Vector witness, Vector value) {
  return hn::IfThenElse(hn::IsNaN(witness), witness, value);
}

}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
