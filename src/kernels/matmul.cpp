#include "kernels/matmul.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/shape.h"
#include "kernels/read_ahead.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/matmul.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

// A slab of the right matrix is copied to where it stays in the second-level cache, as panels that
// are each read in one sweep. A few rows of the left one at a time go across it (Goto and van de
// Geijn, 2008).
constexpr int64_t kSlabDepth = 256;
constexpr int64_t kSlabColumns = 384;
constexpr int64_t kPanelColumns = kBlockVectors * kColumnMultiple;

// A transposed left matrix has a line of the cache for each step of the depth, all perhaps in one
// set. So this many of its rows at a time are copied together.
constexpr int64_t kStripRows = 48;

// A rest of four vectors goes as two and two, as in multiply().
Range panel_at(int64_t begin, int64_t end) {
  const bool is_halved = padded(end - begin) == 4 * kColumnMultiple;
  return {begin, std::min(end, begin + (is_halved ? 2 * kColumnMultiple : kPanelColumns))};
}

void copy_rows(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to) {
  const int64_t whole = columns / kLanes * kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < whole; i += kLanes)
      hn::StoreU(hn::LoadU(Floats(), from[row] + i), Floats(), to[row] + i);
  }
  for (int64_t row = 0; row < rows && whole < columns; ++row)
    std::copy(from[row] + whole, from[row] + columns, to[row] + whole);
}

struct Slab {
  int64_t depth;
  int64_t columns;
  float* data;

  // Its rows are padded to whole vectors.
  Rows<float> operator[](Range panel) const {
    return {data + panel.begin * depth, padded(panel.size())};
  }

  // It takes a band of rows at a time, so as to read them from end to end.
  void pack(Strided from) const {
    const int64_t band = from.column_stride == 1 ? kColumnMultiple : depth;
    for (int64_t k = 0; k < depth; k += band) {
      for (Range panel = panel_at(0, columns); !panel.empty();
           panel = panel_at(panel.end, columns)) {
        const int64_t rows = std::min(band, depth - k);
        const Rows<float> to{(*this)[panel][k], (*this)[panel].stride};
        const float* corner = from.from(k, panel.begin).data;
        if (panel.size() < to.stride) std::fill_n(to.data, rows * to.stride, 0.0F);
        from.column_stride == 1 ? copy_rows({corner, from.row_stride}, rows, panel.size(), to)
                                : transpose({corner, from.column_stride}, panel.size(), rows, to);
      }
    }
  }
};

// A panel that does not end on a whole vector goes by way of a buffer that has room for one.
void multiply_edge(Product p) {
  std::array<float, kStripRows * kPanelColumns> buffer;
  const Rows<float> result = p.result;
  const int64_t columns = std::exchange(p.columns, padded(p.columns));
  p.result = {buffer.data(), p.columns};
  if (p.addend.data != nullptr) {
    std::fill_n(buffer.begin(), p.rows * p.columns, 0.0F);
    copy_rows(p.addend, p.rows, columns, p.result);
    p.addend = p.result.read_only();
  }
  multiply(p);
  copy_rows(p.result.read_only(), p.rows, columns, result);
}

template <typename... Ahead>
void cross_slab(int64_t rows, Strided left, const Slab& slab, Rows<const float> addend,
                Rows<float> result, Ahead&... ahead) {
  for (Range panel = panel_at(0, slab.columns); !panel.empty();
       panel = panel_at(panel.end, slab.columns)) {
    const Product block{rows,
                        slab.depth,
                        panel.size(),
                        left,
                        slab[panel].read_only(),
                        addend.from(0, panel.begin),
                        result.from(0, panel.begin)};
    panel.size() == padded(panel.size()) ? multiply(block, ahead...) : multiply_edge(block);
  }
}

// The slab stands for the product's right matrix.
void multiply_slab(const Matmul& p, const Slab& slab, float* strip, ReadAhead next_slab) {
  const bool copies = p.left.column_stride % (2 * kColumnMultiple) == 0;
  // Narrow rows follow each other closely enough for the processor to see where they lead.
  const bool is_narrow = p.result.stride <= 4 * kColumnMultiple;
  for (int64_t top = 0; top < p.rows; top += kStripRows) {
    const int64_t rows = std::min(kStripRows, p.rows - top);
    Strided left = p.left.from(top, 0);
    if (copies) {
      copy_rows({left.data, left.column_stride}, p.depth, rows, {strip, kStripRows});
      left = transposed({strip, kStripRows});
    }
    if (is_narrow) {
      cross_slab(rows, left, slab, p.addend.from(top, 0), p.result.from(top, 0));
      continue;
    }
    const auto rows_after = [&](int64_t row, int64_t most) { return std::min(most, p.rows - row); };
    ReadAhead next_left(p.left.from(top + rows, 0), rows_after(top + rows, kStripRows), p.depth);
    for (int64_t row = top; row < top + rows; row += kBlockRows) {
      const int64_t end = row + rows_after(row, kBlockRows);
      ReadAhead next_result(as_is(p.result.from(end, 0).read_only()), rows_after(end, kBlockRows),
                            p.columns);
      cross_slab(end - row, left.from(row - top, 0), slab, p.addend.from(row, 0),
                 p.result.from(row, 0), next_left, next_result, next_slab);
    }
  }
}

void matmul_in_slabs(const Matmul& p, float* scratch) {
  const int64_t depth = padded(divide_up(p.depth, divide_up(p.depth, kSlabDepth)));
  const int64_t columns =
      round_up(divide_up(p.columns, divide_up(p.columns, kSlabColumns)), kPanelColumns);
  const auto slab_at = [&](int64_t k, int64_t column) {
    return Slab{std::min(depth, p.depth - k), std::min(columns, p.columns - column),
                scratch + depth * kStripRows};
  };
  for (int64_t column = 0; column < p.columns; column += columns) {
    const Rows<float> result = p.result.from(0, column);
    for (int64_t k = 0; k < p.depth; k += depth) {
      const Slab slab = slab_at(k, column);
      slab.pack(p.right.from(k, column));
      const auto [next_k, next_column] = k + depth < p.depth
                                             ? std::pair(k + depth, column)
                                             : std::pair(int64_t{0}, column + columns);
      const Slab next = slab_at(next_k, next_column);
      multiply_slab({.rows = p.rows,
                     .depth = slab.depth,
                     .columns = slab.columns,
                     .left = p.left.from(0, k),
                     .addend = k == 0 ? p.addend.from(0, column) : result.read_only(),
                     .result = result},
                    slab, scratch, {p.right.from(next_k, next_column), next.depth, next.columns});
    }
  }
}

int64_t slab_size(int64_t depth, int64_t columns) {
  return std::min(padded(depth), kSlabDepth) *
         (kStripRows + padded(std::min(columns, kSlabColumns)));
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
