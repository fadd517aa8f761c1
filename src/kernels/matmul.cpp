#include "kernels/matmul.h"

#include <algorithm>
#include <array>

#include "base/shape.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/matmul.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

// A slab of the right matrix is copied to where it stays in the second-level cache, and a few rows
// of the left one at a time go across it (Goto and van de Geijn, 2008).
constexpr int64_t kSlabDepth = 256;
constexpr int64_t kSlabColumns = 384;

// The columns beyond the last whole vector go by way of a buffer that has room for one.
void multiply_edge(Product p, int64_t columns) {
  std::array<float, kBlockRows * kColumnMultiple> buffer{};
  const Rows<float> edge{buffer.data(), kColumnMultiple};
  const Rows<float> result = p.result;
  for (int64_t row = 0; p.addend.data != nullptr && row < p.rows; ++row) {
    std::copy_n(p.addend[row], columns, edge[row]);
  }
  p.columns = kColumnMultiple;
  p.addend = edge.read_only();
  p.result = edge;
  multiply(p);
  for (int64_t row = 0; row < p.rows; ++row) std::copy_n(edge[row], columns, result[row]);
}

// A transposed left matrix has a line of the cache for each step of the depth, all perhaps in one
// set. So this many of its rows at a time are copied together.
constexpr int64_t kStripRows = 48;

// The slab's right matrix is padded to whole vectors, though its columns may not be.
void multiply_rows(const Product& slab) {
  const int64_t whole = slab.columns / kColumnMultiple * kColumnMultiple;
  // Narrow rows follow each other closely enough for the processor to see where they lead.
  if (whole == slab.columns && slab.result.stride <= 4 * kColumnMultiple) {
    multiply(slab);
    return;
  }
  for (int64_t row = 0; row < slab.rows; row += kBlockRows) {
    const auto block = [&](int64_t column) {
      const bool adds = slab.addend.data != nullptr;
      return Product{.rows = std::min<int64_t>(kBlockRows, slab.rows - row),
                     .depth = slab.depth,
                     .columns = whole,
                     .left = slab.left.from(row, 0),
                     .right = slab.right.from_column(column),
                     .addend = {adds ? slab.addend[row] + column : nullptr, slab.addend.stride},
                     .result = {slab.result[row] + column, slab.result.stride}};
    };
    // The rows are too short for the processor to see where they lead.
    for (int64_t next = row + kBlockRows; next < std::min(slab.rows, row + 2 * kBlockRows);
         ++next) {
      for (int64_t i = 0; slab.left.column_stride == 1 && i < slab.depth; i += kColumnMultiple)
        hwy::Prefetch(slab.left.from(next, i).data);
      for (int64_t i = 0; i < slab.columns; i += kColumnMultiple)
        hwy::Prefetch(slab.result[next] + i);
    }
    multiply(block(0));
    if (whole < slab.columns) multiply_edge(block(whole), slab.columns - whole);
  }
}

void copy_rows(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
  const int64_t whole = columns / kLanes * kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < whole; i += kLanes) {
      hwy::Prefetch(from[std::min(row + 8, rows - 1)] + i);
      hn::StoreU(hn::LoadU(Floats(), from[row] + i), Floats(), to[row] + i);
    }
    for (int64_t i = whole; i < columns; ++i) to[row][i] = from[row][i];
  }
}

void multiply_slab(const Product& slab, float* strip) {
  if (slab.left.column_stride % (2 * kColumnMultiple) != 0) {
    multiply_rows(slab);
    return;
  }
  for (int64_t row = 0; row < slab.rows; row += kStripRows) {
    Product part = slab;
    part.rows = std::min(kStripRows, slab.rows - row);
    copy_rows({slab.left.from(row, 0).data, slab.left.column_stride}, slab.depth, part.rows,
              {strip, kStripRows});
    part.left = transposed({strip, kStripRows});
    part.result.data = slab.result[row];
    if (slab.addend.data != nullptr) part.addend.data = slab.addend[row];
    multiply_rows(part);
  }
}

void pack(Strided from, int64_t depth, int64_t width, Rows<float> to) {
  from.column_stride == 1 ? copy_rows({from.data, from.row_stride}, depth, width, to)
                          : transpose({from.data, from.column_stride}, width, depth, to);
  for (int64_t row = 0; row < depth && width < padded(width); ++row)
    std::fill(to[row] + width, to[row] + padded(width), 0.0F);
}

void matmul_in_slabs(const Matmul& p, float* scratch) {
  const int64_t slab_depth = padded(divide_up(p.depth, divide_up(p.depth, kSlabDepth)));
  for (int64_t column = 0; column < p.columns; column += kSlabColumns) {
    const int64_t columns = std::min(kSlabColumns, p.columns - column);
    const Rows<float> packed{scratch + slab_depth * kStripRows, spread(columns)};
    const Rows<float> result = p.result.from_column(column);
    for (int64_t k = 0; k < p.depth; k += slab_depth) {
      const int64_t depth = std::min(slab_depth, p.depth - k);
      pack(p.right.from(k, column), depth, columns, packed);
      Rows<const float> addend = result.read_only();
      if (k == 0) addend = p.addend.data == nullptr ? p.addend : p.addend.from_column(column);
      multiply_slab({p.rows, depth, columns, p.left.from(0, k), packed.read_only(), addend, result},
                    scratch);
    }
  }
}

int64_t slab_size(int64_t depth, int64_t columns) {
  return std::min(padded(depth), kSlabDepth) *
         (kStripRows + spread(std::min(columns, kSlabColumns)));
}

}  // namespace
}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::engine::kernels {

HWY_EXPORT(matmul_in_slabs);
HWY_EXPORT(slab_size);

int64_t matmul_scratch_size(int64_t depth, int64_t columns) {
  return HWY_DYNAMIC_DISPATCH(slab_size)(depth, columns);
}

void matmul(const Matmul& product, float* scratch) {
  HWY_DYNAMIC_DISPATCH(matmul_in_slabs)(product, scratch);
}

}  // namespace abreast::engine::kernels
#endif
