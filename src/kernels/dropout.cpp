#include "kernels/dropout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/dropout.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

// Simple enough for the compiler to vectorise for each instruction set.
void mask_loop(const DropoutMask mask, Range rows, int64_t columns, float* out) {
  for (int64_t row = rows.begin; row < rows.end; ++row, out += columns) {
    const uint32_t offset = mask.key * row_offset(row);
    const uint32_t factor = mask.key * row_factor(row);
    for (int64_t column = 0; column < columns; ++column) {
      const auto bits = static_cast<int32_t>(offset + factor * column_draw(column));
      out[column] = bits >= mask.threshold ? mask.kept : 0.0F;
    }
  }
}

}  // namespace
}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::engine::kernels {

HWY_EXPORT(mask_loop);

void fill_dropout_mask(const DropoutMask& mask, Range rows, int64_t columns, float* out) {
  HWY_DYNAMIC_DISPATCH(mask_loop)(mask, rows, columns, out);
}

}  // namespace abreast::engine::kernels
#endif
