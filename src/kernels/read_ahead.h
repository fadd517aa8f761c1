#pragma once

#include <cstdint>

#include "kernels/matrix.h"

namespace abreast::engine::kernels {

// Fetches a matrix into the cache, a line at each call. A product makes the calls between its
// multiplications, because a processor drops most of the prefetches that come in a burst.
class ReadAhead {
 public:
  ReadAhead() = default;
  // One of the matrix's strides must be 1. It may have no rows or columns.
  ReadAhead(Strided matrix, int64_t rows, int64_t columns) : run_(matrix.data) {
    const bool is_transposed = matrix.column_stride != 1;
    stride_ = is_transposed ? matrix.column_stride : matrix.row_stride;
    length_ = is_transposed ? rows : columns;
    if (rows > 0 && columns > 0) runs_ = is_transposed ? columns : rows;
  }

  void advance() {
    if (runs_ == 0) return;
    __builtin_prefetch(run_ + place_);
    place_ += kColumnMultiple;
    if (place_ < length_) return;
    place_ = 0;
    run_ += stride_;
    --runs_;
  }

 private:
  const float* run_ = nullptr;
  int64_t stride_ = 0;
  int64_t length_ = 0;
  int64_t runs_ = 0;  // that are left
  int64_t place_ = 0;
};

}  // namespace abreast::engine::kernels
