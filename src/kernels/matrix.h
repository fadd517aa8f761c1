#pragma once

#include <cstdint>

namespace abreast::engine::kernels {

// Rows are padded to this many floats, a whole number of vectors on every instruction set.
inline constexpr int64_t kColumnMultiple = 16;

constexpr int64_t padded(int64_t columns) {
  return (columns + kColumnMultiple - 1) / kColumnMultiple * kColumnMultiple;
}

// A row stride of an odd number of cache lines, so that a column spreads over all cache sets.
constexpr int64_t spread(int64_t columns) {
  return padded(columns) | kColumnMultiple;
}

// A matrix with contiguous rows. A stride of zero repeats one row.
template <typename T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  // An absent matrix stays absent.
  Rows from(int64_t row, int64_t column) const {
    return {data == nullptr ? data : data + row * stride + column, stride};
  }
  Rows<const T> read_only() const { return {data, stride}; }
};

void transpose(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to);
void add_to(float* sum, const float* more, int64_t count);

// A matrix that is read one element at a time, and so may be transposed for free.
struct Strided {
  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  Strided from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

inline Strided as_is(Rows<const float> matrix) {
  return {.data = matrix.data, .row_stride = matrix.stride, .column_stride = 1};
}

inline Strided transposed(Rows<const float> matrix) {
  return {.data = matrix.data, .row_stride = 1, .column_stride = matrix.stride};
}

// result = left * right + addend. The addend may be absent, or be the result itself.
struct Product {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;  // a multiple of kColumnMultiple
  Strided left;
  Rows<const float> right;
  Rows<const float> addend;
  Rows<float> result;
};

}  // namespace abreast::engine::kernels
