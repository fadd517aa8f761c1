#pragma once

// The three passes of a convolution over images with their channels last, and a kernel as Keras
// keeps it: (rows, columns, inputs, filters). Nothing is reordered, and nothing is allocated.

#include <cstdint>

#include "base/shape.h"

namespace abreast::engine::kernels {

struct Convolution {
  struct Axis {
    int64_t input = 1;
    int64_t output = 1;
    int64_t window = 1;
    int64_t stride = 1;
    int64_t margin = 0;  // before; the one after follows from the sizes
  };

  int64_t samples = 0;
  Axis down;
  Axis across;
  int64_t inputs = 0;
  int64_t filters = 0;
};

// One of several threads, each with its own scratch.
struct Lane {
  int64_t index = 0;
  int64_t count = 1;
  float* scratch = nullptr;

  Range part_of(int64_t total) const { return even_part(total, count, index); }
};

struct ConvolutionMethod {
  int64_t (*scratch_size)(const Convolution&);  // in floats
  // The bias may be null.
  void (*forward)(const Convolution&, Lane, const float* x, const float* kernel, const float* bias,
                  float* y);
  void (*backward)(const Convolution&, Lane, const float* dy, const float* kernel, float* dx);
  // Adds that of the lane's samples, for these filters. Their first is a multiple of 16.
  void (*add_kernel_gradient)(const Convolution&, Lane, Range filters, const float* x,
                              const float* dy, float* sum);
};

// For any shape: a few windows at a time are copied out as the rows of a matrix.
extern const ConvolutionMethod kByPatches;

// With a quarter of the multiplications.
extern const ConvolutionMethod kWinograd;
bool suits_winograd(const Convolution& shape);

}  // namespace abreast::engine::kernels
