#pragma once

// The product of matrices of any size. A BLAS would do, but MKL keeps buffers as large as its
// operands where no memory limit can see them, and leaves AVX-512 unused on AMD's processors.

#include <cstdint>

#include "kernels/matrix.h"

namespace abreast::engine::kernels {

// result = left * right + addend. The addend may be absent, one repeated row, or the result itself.
// Either factor may be transposed.
struct Matmul {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  Strided left;
  Strided right;
  Rows<const float> addend;
  Rows<float> result;
};

// In floats.
int64_t matmul_scratch_size(int64_t depth, int64_t columns);

void matmul(const Matmul& product, float* scratch);

}  // namespace abreast::engine::kernels
