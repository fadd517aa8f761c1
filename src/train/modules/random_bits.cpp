#include "train/modules/random_bits.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <cmath>
#include <map>
#include <mutex>
#include <unordered_map>

#include "kernels/dropout.h"
#include "runtime/device/transfers.h"
#include "runtime/sharding/batch_scope.h"

namespace abreast::engine {
namespace {

using BitSequence = uint32_t (*)(uint32_t);

// Offsets are even, and factors, draws and keys are odd. So no key leaves an element's bits at 0.
uint32_t offset_or_factor(uint32_t index) {
  return (kernels::mix(index + 0x9e3779b9) & ~1U) | (index % 2);
}

uint32_t column_draw(uint32_t column) {
  return kernels::mix(column + 0x3c6ef372) | 1;
}

// Each device keeps as much of a sequence as it has ever needed.
at::Tensor first_of(BitSequence sequence, int64_t size, c10::Device device) {
  // It is never destroyed, since CUDA may have ended by then.
  static auto* const tables =
      new std::map<BitSequence, std::unordered_map<c10::Device, at::Tensor>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  at::Tensor& table = (*tables)[sequence][device];
  if (!table.defined() || table.numel() < size) {
    const c10::InferenceMode for_any_use(false);
    const sharding::BatchScope undivided(nullptr);
    const at::Tensor host = at::empty({size}, at::kInt);
    auto* values = host.data_ptr<int32_t>();
    for (int64_t i = 0; i < size; ++i) values[i] = static_cast<int32_t>(sequence(i));
    table = upload(host, device);
  }
  return table.narrow(0, 0, size);
}

}  // namespace

RandomBits::RandomBits(RandomKey key, int64_t rows, int64_t columns, c10::Device device)
    : draws(first_of(column_draw, columns, device)) {
  const auto odd_key = static_cast<int32_t>(key.bits(0) | 1);
  const at::Tensor keyed =
      first_of(offset_or_factor, 2 * rows, device).mul(odd_key).view({rows, 2});
  offsets = keyed.narrow(1, 0, 1);
  factors = keyed.narrow(1, 1, 1);
}

int32_t threshold_for(double rate) {
  return static_cast<int32_t>(static_cast<int64_t>(std::ldexp(rate, 32)) + INT32_MIN);
}

}  // namespace abreast::engine
