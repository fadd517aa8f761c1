#include "kernels/dropout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/dropout.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

// Simple enough for the compiler to vectorise for each instruction set.
void mask_loop(const DropoutMask mask, Range positions, int64_t columns, float* out) {
  for (int64_t position = positions.begin; position < positions.end; ++position, out += columns) {
    const uint32_t row = mix(static_cast<uint32_t>(position) ^ mask.row_key);
    for (int64_t column = 0; column < columns; ++column) {
      const uint32_t bits = mix(row + mix(static_cast<uint32_t>(column) ^ mask.column_key));
      out[column] = bits >> 8 >= mask.threshold ? mask.kept : 0.0F;
    }
  }
}

}  // namespace
}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::engine::kernels {

HWY_EXPORT(mask_loop);

void fill_dropout_mask(const DropoutMask& mask, Range positions, int64_t columns, float* out) {
  HWY_DYNAMIC_DISPATCH(mask_loop)(mask, positions, columns, out);
}

}  // namespace abreast::engine::kernels
#endif
