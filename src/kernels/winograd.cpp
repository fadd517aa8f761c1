// Lavin and Gray (2016). A tile of 4x4 outputs takes 6x6 inputs. Once those and the kernel are
// transformed, the convolution is 36 independent products of (tiles, inputs) by (inputs, filters).
//
// A transformed kernel is four times the size, so each block of it is made just before its use, and
// never leaves the cache.

#include <algorithm>
#include <utility>

#include "kernels/convolution.h"
#include "kernels/read_ahead.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/winograd.cpp"
#include <hwy/foreach_target.h>

#include "kernels/product-inl.h"
#include "kernels/winograd_transforms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace abreast::engine::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kPoints = 36;
constexpr int64_t kTiles = 32;
constexpr int64_t kBlockInputs = 64;
constexpr int64_t kBlockFilters = 48;

// A matrix for each point. Odd strides, in lines of the cache, keep them off each other's sets.
struct Planes {
  Planes(int64_t rows, int64_t columns)
      : row_stride(spread(columns)), stride(spread(rows * row_stride)) {}

  Rows<float> operator[](int64_t point) const { return {data + point * stride, row_stride}; }

  int64_t row_stride;
  int64_t stride;
  float* data = nullptr;
};

// A rest of one vector would leave the multipliers idle, so it joins the block before.
Range block_at(int64_t begin, int64_t end) {
  return {begin, end - begin <= kBlockFilters + kColumnMultiple ? end : begin + kBlockFilters};
}

struct Scratch {
  Scratch(const Convolution& c, float* start)
      : inputs(kTiles, c.inputs),
        kernel(std::min(c.inputs, kBlockInputs), widest_block(c)),
        outputs(kTiles, widest_block(c)) {
    const auto take = [&](int64_t floats) {
      const int64_t offset = std::exchange(size, size + floats);
      return start == nullptr ? start : start + offset;
    };
    for (Planes* planes : {&inputs, &kernel, &outputs})
      planes->data = take(kPoints * planes->stride);
    turned = take(9 * kBlockInputs * widest_block(c));
    zeros = take(std::max(c.inputs, c.filters));
    waste = take(c.filters);
    if (start != nullptr) std::fill(zeros, waste, 0.0F);
  }

  static int64_t widest_block(const Convolution& c) {
    return std::min(c.filters, kBlockFilters + kColumnMultiple);
  }

  Planes inputs, kernel, outputs;
  float* turned;  // a block of the kernel, transposed
  float* zeros;   // what is read outside an image
  float* waste;   // what is written there
  int64_t size = 0;
};

struct Images {
  int64_t height, width, channels;
  int64_t top = 0, left = 0;  // margins
};

int64_t tile_count(const Convolution& c) {
  return c.samples * divide_up(c.down.output, 4) * divide_up(c.across.output, 4);
}

// Where the pixels of a tile are.
template <int64_t Side, typename T>
HWY_INLINE std::array<T*, Side * Side> pixels_of(const Convolution& c, int64_t tile,
                                                 const Images& images, T* data, T* outside) {
  const auto columns = static_cast<uint32_t>(divide_up(c.across.output, 4));
  const auto rows = static_cast<uint32_t>(divide_up(c.down.output, 4));
  const uint32_t band = static_cast<uint32_t>(tile) / columns;
  const int64_t top = int64_t{band % rows} * 4 - images.top;
  const int64_t left = (tile - int64_t{band} * columns) * 4 - images.left;
  const Range inside{std::max<int64_t>(0, -left), std::min(Side, images.width - left)};
  std::array<T*, Side * Side> pixels;
  for (int64_t y = 0; y < Side; ++y) {
    const bool is_outside = top + y < 0 || top + y >= images.height;
    const int64_t first = (band / rows * images.height + top + y) * images.width + left;
    T** row = &pixels[y * Side];
    if (!is_outside && inside.size() == Side) {
      for (int64_t x = 0; x < Side; ++x) row[x] = data + (first + x) * images.channels;
      continue;
    }
    std::fill_n(row, Side, outside);
    for (int64_t x = inside.begin; x < inside.end && !is_outside; ++x)
      row[x] = data + (first + x) * images.channels;
  }
  return pixels;
}

// Tiles are read in bursts, which the processor cannot keep up with. So the part of the images
// that the next tiles cover is fetched during the products.
ReadAhead after(const Convolution& c, Range tiles, const Images& images, const float* data) {
  const int64_t columns = divide_up(c.across.output, 4);
  const int64_t rows = divide_up(c.down.output, 4);
  const auto start_of = [&](int64_t tile) {
    const int64_t band = divide_up(std::min(tile, tile_count(c)), columns);
    const int64_t row = band / rows * images.height + std::min(images.height, band % rows * 4);
    return data + row * images.width * images.channels;
  };
  const float* next = start_of(tiles.end);
  return {as_is({next, 0}), 1, start_of(tiles.end + kTiles) - next};
}

template <int64_t Side, auto Along>
void read_tiles(const Convolution& c, Range tiles, const Images& images, const float* data,
                Range channels, const float* zeros, const Planes planes) {
  for (int64_t row = 0; row < tiles.size(); ++row) {
    const auto pixels = pixels_of<Side>(c, tiles.begin + row, images, data, zeros);
    for (int64_t k = channels.begin; k < channels.end; k += kLanes) {
      float* to = planes[0][row] + k - channels.begin;
      transform_square<Side, 6, Along>(
          [&](size_t i) HWY_ATTR { return hn::LoadU(Floats(), pixels[i] + k); },
          [&](size_t, Vector value)
              HWY_ATTR { hn::StoreU(value, Floats(), std::exchange(to, to + planes.stride)); });
    }
  }
}

// Returns what fetches the next tiles' inputs, and their outputs.
std::array<ReadAhead, 2> read_inputs(const Convolution& c, Range tiles, const float* x,
                                     const float* y, const Scratch& scratch) {
  const Images images{c.down.input, c.across.input, c.inputs, c.down.margin, c.across.margin};
  read_tiles<6, from_input>(c, tiles, images, x, {0, c.inputs}, scratch.zeros, scratch.inputs);
  return {after(c, tiles, images, x),
          after(c, tiles, {c.down.output, c.across.output, c.filters}, y)};
}

void write_tiles(const Convolution& c, Range tiles, Range filters, const float* bias, float* y,
                 const Scratch& scratch) {
  const Planes planes = scratch.outputs;
  for (int64_t row = 0; row < tiles.size(); ++row) {
    const auto pixels = pixels_of<4>(c, tiles.begin + row,
                                     {c.down.output, c.across.output, c.filters}, y, scratch.waste);
    for (int64_t k = filters.begin; k < filters.end; k += kLanes) {
      const Vector shift = hn::LoadU(Floats(), bias + k);
      const float* from = planes[0][row] + k - filters.begin;
      transform_square<6, 4, to_output>(
          [&](size_t i) HWY_ATTR { return hn::LoadU(Floats(), from + i * planes.stride); },
          [&](size_t i, Vector value)
              HWY_ATTR { hn::StoreU(value + shift, Floats(), pixels[i] + k); });
    }
  }
}

// With `is_turned`, the kernel is that of the opposite pass: mirrored, and (filters, inputs).
void read_kernel(const Convolution& c, const float* kernel, bool is_turned, Range inputs,
                 Range filters, const Scratch& scratch) {
  Rows<const float> block{kernel + inputs.begin * c.filters + filters.begin, c.filters};
  int64_t cell = c.inputs * c.filters;
  if (is_turned) {
    const int64_t size = inputs.size() * filters.size();
    for (int64_t i = 0; i < 9; ++i) {
      transpose({kernel + (8 - i) * cell + filters.begin * c.inputs + inputs.begin, c.inputs},
                filters.size(), inputs.size(), {scratch.turned + i * size, filters.size()});
    }
    block = {scratch.turned, filters.size()};
    cell = size;
  }
  const Planes planes = scratch.kernel;
  for (int64_t row = 0; row < inputs.size(); ++row) {
    for (int64_t k = 0; k < filters.size(); k += kLanes) {
      float* to = planes[0][row] + k;
      transform_square<3, 6, from_kernel>(
          [&](size_t i) HWY_ATTR { return hn::LoadU(Floats(), block[row] + i * cell + k); },
          [&](size_t, Vector value)
              HWY_ATTR { hn::StoreU(value, Floats(), std::exchange(to, to + planes.stride)); });
    }
  }
}

void add_to_kernel(const Convolution& c, Range inputs, Range filters, const Planes planes,
                   float* sum) {
  const int64_t cell = c.inputs * c.filters;
  for (int64_t row = 0; row < inputs.size(); ++row) {
    for (int64_t k = 0; k < filters.size(); k += kLanes) {
      float* to = sum + (inputs.begin + row) * c.filters + filters.begin + k;
      transform_square<6, 3, to_kernel>(
          [&](size_t i)
              HWY_ATTR { return hn::LoadU(Floats(), planes[0][row] + i * planes.stride + k); },
          [&](size_t i, Vector value) HWY_ATTR {
            hn::StoreU(value + hn::LoadU(Floats(), to + i * cell), Floats(), to + i * cell);
          });
    }
  }
}

bool is_one_block(const Convolution& c, Range filters) {
  return c.inputs <= kBlockInputs && block_at(filters.begin, filters.end).end == filters.end;
}

void slide(const Convolution& c, Lane lane, const float* x, const float* kernel, bool is_turned,
           const float* bias, float* y) {
  const Scratch scratch(c, lane.scratch);
  const Range all = lane.part_of(tile_count(c));
  for (int64_t first = all.begin; first < all.end; first += kTiles) {
    const Range tiles{first, std::min(all.end, first + kTiles)};
    auto [next_inputs, next_outputs] = read_inputs(c, tiles, x, y, scratch);
    for (Range filters = block_at(0, c.filters); !filters.empty();
         filters = block_at(filters.end, c.filters)) {
      for (int64_t k = 0; k < c.inputs; k += kBlockInputs) {
        const Range inputs{k, std::min(c.inputs, k + kBlockInputs)};
        if (first == all.begin || !is_one_block(c, {0, c.filters}))
          read_kernel(c, kernel, is_turned, inputs, filters, scratch);
        for (int64_t point = 0; point < kPoints; ++point) {
          multiply({tiles.size(), inputs.size(), filters.size(),
                    as_is(scratch.inputs[point].from(0, k).read_only()),
                    scratch.kernel[point].read_only(),
                    k > 0 ? scratch.outputs[point].read_only() : Rows<const float>(),
                    scratch.outputs[point]},
                   next_inputs, next_outputs);
        }
      }
      write_tiles(c, tiles, filters, bias != nullptr ? bias : scratch.zeros, y, scratch);
    }
  }
}

void correlate(const Convolution& c, Lane lane, Range own, const float* x, const float* dy,
               float* sum) {
  const Scratch scratch(c, lane.scratch);
  const Range all = lane.part_of(tile_count(c));
  const bool stays = is_one_block(c, own);
  for (int64_t first = all.begin; first < all.end; first += kTiles) {
    const Range tiles{first, std::min(all.end, first + kTiles)};
    auto [next_inputs, next_outputs] = read_inputs(c, tiles, x, dy, scratch);
    for (Range filters = block_at(own.begin, own.end); !filters.empty();
         filters = block_at(filters.end, own.end)) {
      read_tiles<4, from_output>(c, tiles, {c.down.output, c.across.output, c.filters}, dy, filters,
                                 scratch.zeros, scratch.outputs);
      for (int64_t k = 0; k < c.inputs; k += kBlockInputs) {
        const Range inputs{k, std::min(c.inputs, k + kBlockInputs)};
        for (int64_t point = 0; point < kPoints; ++point) {
          multiply(
              {inputs.size(), tiles.size(), filters.size(),
               transposed(scratch.inputs[point].from(0, k).read_only()),
               scratch.outputs[point].read_only(),
               stays && first > all.begin ? scratch.kernel[point].read_only() : Rows<const float>(),
               scratch.kernel[point]},
              next_inputs, next_outputs);
        }
        if (!stays || tiles.end == all.end) add_to_kernel(c, inputs, filters, scratch.kernel, sum);
      }
    }
  }
}

int64_t scratch_floats(const Convolution& c) {
  return Scratch(c, nullptr).size;
}

}  // namespace
}  // namespace abreast::engine::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace abreast::engine::kernels {
namespace {

HWY_EXPORT(slide);
HWY_EXPORT(correlate);
HWY_EXPORT(scratch_floats);

// The input's gradient is a convolution of the output's.
Convolution opposite(const Convolution& c) {
  const auto of = [](const Convolution::Axis& axis) {
    return Convolution::Axis{axis.output, axis.input, 3, 1, 2 - axis.margin};
  };
  return {c.samples, of(c.down), of(c.across), c.filters, c.inputs};
}

int64_t scratch_size(const Convolution& c) {
  return std::max(HWY_DYNAMIC_DISPATCH(scratch_floats)(c),
                  HWY_DYNAMIC_DISPATCH(scratch_floats)(opposite(c)));
}

void forward(const Convolution& c, Lane lane, const float* x, const float* kernel,
             const float* bias, float* y) {
  HWY_DYNAMIC_DISPATCH(slide)(c, lane, x, kernel, /*is_turned=*/false, bias, y);
}

void backward(const Convolution& c, Lane lane, const float* dy, const float* kernel, float* dx) {
  HWY_DYNAMIC_DISPATCH(slide)(opposite(c), lane, dy, kernel, /*is_turned=*/true, nullptr, dx);
}

void add_kernel_gradient(const Convolution& c, Lane lane, Range filters, const float* x,
                         const float* dy, float* sum) {
  HWY_DYNAMIC_DISPATCH(correlate)(c, lane, filters, x, dy, sum);
}

}  // namespace

const ConvolutionMethod kWinograd{scratch_size, forward, backward, add_kernel_gradient};

bool suits_winograd(const Convolution& shape) {
  const auto suits = [](const Convolution::Axis& axis) {
    return axis.window == 3 && axis.stride == 1 && axis.output >= 3;
  };
  return suits(shape.down) && suits(shape.across) && shape.inputs % kColumnMultiple == 0 &&
         shape.filters % kColumnMultiple == 0;
}

}  // namespace abreast::engine::kernels
#endif
