#include "train/layers/random_bits.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <cmath>
#include <map>
#include <mutex>

#include "kernels/dropout.h"
#include "runtime/device/transfers.h"
#include "runtime/sharding/batch_scope.h"

namespace abreast::engine {
namespace {

using BitSequence = uint32_t (*)(uint32_t);

uint32_t offset_or_factor(uint32_t index) {
  return index % 2 == 0 ? kernels::row_offset(index / 2) : kernels::row_factor(index / 2);
}

// Each device keeps as much of a sequence as it has ever needed.
at::Tensor first_of(BitSequence sequence, int64_t size, c10::Device device) {
  // It is never destroyed, since CUDA may have ended by then.
  static auto* const tables = new std::map<std::pair<BitSequence, c10::DeviceType>, at::Tensor>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  at::Tensor& table = (*tables)[{sequence, device.type()}];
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

RandomBits::RandomBits(RandomKey key, Range rows, int64_t columns, c10::Device device)
    : draws(first_of(kernels::column_draw, columns, device)) {
  const at::Tensor keyed = first_of(offset_or_factor, 2 * rows.end, device)
                               .narrow(0, 2 * rows.begin, 2 * rows.size())
                               .mul(static_cast<int32_t>(odd_key(key)))
                               .view({rows.size(), 2});
  offsets = keyed.narrow(1, 0, 1);
  factors = keyed.narrow(1, 1, 1);
}

uint32_t odd_key(RandomKey key) {
  return static_cast<uint32_t>(key.bits(0)) | 1;
}

int32_t threshold_for(double rate) {
  return static_cast<int32_t>(static_cast<int64_t>(std::ldexp(rate, 32)) + INT32_MIN);
}

}  // namespace abreast::engine
