#include <algorithm>
#include <cstring>

#include "kernels/convolution.h"
#include "kernels/matmul.h"

namespace abreast::engine::kernels {
namespace {

int64_t patch_size(const Convolution& c) {
  return c.down.window * c.across.window * c.inputs;
}

// Enough rows to repay the packing of the kernel, and if that allows, few enough to stay in cache.
int64_t chunk_rows(const Convolution& c) {
  return round_up(std::clamp<int64_t>((1 << 15) / patch_size(c), 128, 512), 8);
}

int64_t pixels_of(const Convolution& c) {
  return c.down.output * c.across.output;
}

// Then the image is its own patches.
bool is_pointwise(const Convolution& c) {
  const auto is_plain = [](const Convolution::Axis& axis) {
    return axis.window == 1 && axis.stride == 1 && axis.input == axis.output;
  };
  return is_plain(c.down) && is_plain(c.across);
}

struct Scratch {
  Scratch(const Convolution& c, float* start)
      : patches{start, spread(patch_size(c))}, slab(patches[chunk_rows(c)]) {}

  Rows<float> patches;
  float* slab;
};

int64_t scratch_size(const Convolution& c) {
  const int64_t most = std::max({patch_size(c), c.filters, chunk_rows(c)});
  return chunk_rows(c) * spread(patch_size(c)) + matmul_scratch_size(most, most);
}

// Calls visit(place in the patches, place in the images, count) for each row of each window, as far
// as that is inside the image; and before those, at_edge(patch) if some of the window is not.
template <typename AtEdge, typename Visit>
void for_each_run(const Convolution& c, Range pixels, Rows<float> patches, AtEdge at_edge,
                  Visit visit) {
  const auto [down, across] = std::pair(c.down, c.across);
  int64_t column = pixels.begin % across.output;
  int64_t row = pixels.begin / across.output % down.output;
  int64_t sample = pixels.begin / pixels_of(c);
  for (int64_t i = 0; i < pixels.size(); ++i) {
    const int64_t top = row * down.stride - down.margin;
    const int64_t left = column * across.stride - across.margin;
    const Range rows{std::max<int64_t>(0, -top), std::min(down.window, down.input - top)};
    const Range columns{std::max<int64_t>(0, -left), std::min(across.window, across.input - left)};
    if (rows.size() < down.window || columns.size() < across.window) at_edge(patches[i]);
    for (int64_t k = rows.begin; k < rows.end && columns.begin < columns.end; ++k) {
      visit(patches[i] + (k * across.window + columns.begin) * c.inputs,
            ((sample * down.input + top + k) * across.input + left + columns.begin) * c.inputs,
            columns.size() * c.inputs);
    }
    column = column + 1 < across.output ? column + 1 : 0;
    if (column == 0) row = row + 1 < down.output ? row + 1 : 0;
    if (column == 0 && row == 0) ++sample;
  }
}

// Runs are often too short to repay a call. The last piece overlaps the one before.
template <int64_t Piece = 8>
void copy_run(const float* from, int64_t count, float* to) {
  if (count < Piece) {
    if constexpr (Piece > 1) copy_run<Piece / 2>(from, count, to);
  } else if (count <= 2 * Piece) {
    std::memcpy(to, from, sizeof(float) * Piece);
    std::memcpy(to + count - Piece, from + count - Piece, sizeof(float) * Piece);
  } else {
    std::copy_n(from, count, to);
  }
}

Rows<const float> patches_of(const Convolution& c, Range pixels, const float* x,
                             Rows<float> patches) {
  if (is_pointwise(c)) return {x + pixels.begin * c.inputs, c.inputs};
  for_each_run(
      c, pixels, patches, [&](float* patch) { std::fill_n(patch, patch_size(c), 0.0F); },
      [&](float* run, int64_t place, int64_t count) { copy_run(x + place, count, run); });
  return patches.read_only();
}

template <typename Work>
void in_chunks(const Convolution& c, Range pixels, Work work) {
  const int64_t count = divide_up(pixels.size(), chunk_rows(c));
  for (int64_t i = 0; i < count; ++i) {
    const Range part = even_part(pixels.size(), count, i);
    work(Range{pixels.begin + part.begin, pixels.begin + part.end});
  }
}

void forward(const Convolution& c, Lane lane, const float* x, const float* kernel,
             const float* bias, float* y) {
  const Scratch scratch(c, lane.scratch);
  in_chunks(c, lane.part_of(c.samples * pixels_of(c)), [&](Range pixels) {
    matmul({.rows = pixels.size(),
            .depth = patch_size(c),
            .columns = c.filters,
            .left = as_is(patches_of(c, pixels, x, scratch.patches)),
            .right = as_is({kernel, c.filters}),
            .addend = {bias, 0},
            .result = {y + pixels.begin * c.filters, c.filters}},
           scratch.slab);
  });
}

// Windows overlap, so a lane takes whole samples.
void backward(const Convolution& c, Lane lane, const float* dy, const float* kernel, float* dx) {
  const Scratch scratch(c, lane.scratch);
  const Range samples = lane.part_of(c.samples);
  const int64_t image = c.down.input * c.across.input * c.inputs;
  int64_t cleared = samples.begin;
  in_chunks(c, {samples.begin * pixels_of(c), samples.end * pixels_of(c)}, [&](Range pixels) {
    matmul({.rows = pixels.size(),
            .depth = c.filters,
            .columns = patch_size(c),
            .left = as_is({dy + pixels.begin * c.filters, c.filters}),
            .right = transposed({kernel, c.filters}),
            .result = is_pointwise(c) ? Rows<float>{dx + pixels.begin * c.inputs, c.inputs}
                                      : scratch.patches},
           scratch.slab);
    if (is_pointwise(c)) return;
    for (; cleared * pixels_of(c) < pixels.end; ++cleared)
      std::fill_n(dx + cleared * image, image, 0.0F);
    for_each_run(
        c, pixels, scratch.patches, [](float*) {},
        [&](const float* run, int64_t place, int64_t count) { add_to(dx + place, run, count); });
  });
}

void add_kernel_gradient(const Convolution& c, Lane lane, Range filters, const float* x,
                         const float* dy, float* sum) {
  const Scratch scratch(c, lane.scratch);
  const Rows<float> own{sum + filters.begin, c.filters};
  in_chunks(c, lane.part_of(c.samples * pixels_of(c)), [&](Range pixels) {
    matmul({.rows = patch_size(c),
            .depth = pixels.size(),
            .columns = filters.size(),
            .left = transposed(patches_of(c, pixels, x, scratch.patches)),
            .right = as_is({dy + pixels.begin * c.filters + filters.begin, c.filters}),
            .addend = own.read_only(),
            .result = own},
           scratch.slab);
  });
}

}  // namespace

const ConvolutionMethod kByPatches{scratch_size, forward, backward, add_kernel_gradient};

}  // namespace abreast::engine::kernels
