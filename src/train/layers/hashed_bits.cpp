#include "train/layers/hashed_bits.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <fmt/format.h>
#include <torch/library.h>

#include "kernels/dropout.h"
#include "runtime/device/cuda.h"

namespace abreast::engine {
namespace {

// Each takes two vectors of indices, and one of their two keys.
using HashKernel = at::Tensor(const at::Tensor& rows, const at::Tensor& columns,
                              const at::Tensor& keys);

at::Tensor hash_on_cpu(const at::Tensor& rows, const at::Tensor& columns, const at::Tensor& keys) {
  const auto values = [](const at::Tensor& vector) {
    return std::span(vector.const_data_ptr<int32_t>(), vector.numel());
  };
  const auto [row_key, column_key] = std::pair(values(keys)[0], values(keys)[1]);
  at::Tensor bits = rows.new_empty({rows.numel(), columns.numel()});
  auto* next = bits.data_ptr<int32_t>();
  for (const int32_t row : values(rows)) {
    const uint32_t offset = kernels::mix(row ^ row_key);
    for (const int32_t column : values(columns))
      *next++ = static_cast<int32_t>(kernels::mix(offset + kernels::mix(column ^ column_key)) >> 8);
  }
  return bits;
}

// LibTorch takes the source's last function as the one to apply.
at::Tensor hash_on_gpu(const at::Tensor& rows, const at::Tensor& columns, const at::Tensor& keys) {
  static const std::string source = fmt::format(R"(
    inline unsigned mix(unsigned x) {{
      x = (x ^ (x >> 16)) * {}u;
      x = (x ^ (x >> 15)) * {}u;
      return x ^ (x >> 16);
    }}
    template <typename T> T hashed_bits(T row, T column, T row_key, T column_key) {{
      return mix(mix(row ^ row_key) + mix(column ^ column_key)) >> 8;
    }})",
                                                kernels::kMixFactors[0], kernels::kMixFactors[1]);
  return launch_elementwise(source, "hashed_bits", {rows.unsqueeze(1), columns, keys[0], keys[1]});
}

// As an operator, so that emulated GPUs can get its values from the CPU's kernel.
c10::TypedOperatorHandle<HashKernel> define_hash() {
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "abreast", std::nullopt, __FILE__,
                                      __LINE__);  // for good
  library.def("hashed_bits(Tensor rows, Tensor columns, Tensor keys) -> Tensor");
  library.impl("hashed_bits", c10::DispatchKey::CPU, hash_on_cpu);
  library.impl("hashed_bits", c10::DispatchKey::CompositeExplicitAutograd, hash_on_gpu);
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow("abreast::hashed_bits", "")
      .typed<HashKernel>();
}

}  // namespace

at::Tensor hashed_bits(const Step& step, int64_t index, int64_t columns, c10::Device device) {
  static const c10::TypedOperatorHandle<HashKernel> hash = define_hash();
  const at::TensorOptions options(device);
  const at::Tensor keys =
      step.replayed_bits
          ? step.replayed_bits(index)
          : at::full({1}, static_cast<int64_t>(step.random.bits(index)), options.dtype(at::kLong));
  const at::Tensor indices =
      at::arange(std::max(step.positions.end, columns), options.dtype(at::kInt));
  return hash.call(indices.slice(0, step.positions.begin, step.positions.end),
                   indices.slice(0, 0, columns), keys.view(at::kInt));
}

at::Tensor hashed_uniform(const Step& step, RandomKey key, int64_t columns, c10::Device device) {
  const at::Tensor bits = hashed_bits(step, static_cast<int64_t>(key.bits(0)), columns, device);
  return bits.bitwise_right_shift(1).to(at::kFloat).add_(0.5).mul_(0x1p-23);
}

}  // namespace abreast::engine
