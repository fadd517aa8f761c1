#include "train/data/loader.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

namespace abreast::engine {

Loader::Loader(Batches& batches, Range steps,
               const std::function<std::vector<SliceRequest>(int64_t)>& slices, c10::Device device,
               const Objective* trained)
    : batches_(batches), steps_(steps), device_(device), trained_(trained) {
  if (!batches.allows_threads()) return;
  slices_ = slices(batches.size_of(steps.begin));
  last_slices_ = slices(batches.size_of(steps.end - 1));
  prefetcher_.emplace((steps.size() - 1) * std::ssize(slices_) + std::ssize(last_slices_),
                      [this](int64_t index) { return gather_ahead(index); });
}

Loader::Loaded Loader::gather_ahead(int64_t index) {
  // Pinning memory from a thread that is bound to no device would open a context on GPU 0.
  const c10::DeviceGuard bound(device_);
  const int64_t before_last = (steps_.size() - 1) * std::ssize(slices_);
  if (index >= before_last) return gather(steps_.end - 1, last_slices_[index - before_last]);
  return gather(steps_.begin + index / std::ssize(slices_), slices_[index % slices_.size()]);
}

Loader::Loaded Loader::gather(int64_t step, const SliceRequest& slice) {
  Batch batch = batches_.gather(step, slice, /*pins=*/!device_.is_cpu());
  Upload upload(device_);
  for_each_tensor(batch, [&](at::Tensor& tensor) { tensor = upload.add(tensor); });
  if (slice.labels && trained_ != nullptr && trained_->has_varying_divisors()) {
    batch.targets.divisors = divisors(step, std::max<int64_t>(16, slice.positions.size()));
  }
  return {std::move(batch), std::move(upload)};
}

// Every worker can read every sample, so this needs no collective. It goes a little at a time,
// because the whole batch may be far more than this worker has room for.
const std::vector<double>& Loader::divisors(int64_t step, int64_t stride) {
  if (counted_.first == step) return counted_.second;
  counted_ = {step, std::vector<double>(trained_->heads().size())};
  const Range batch{0, batches_.size_of(step)};
  for (int64_t first = 0; first < batch.end; first += stride) {
    const SliceRequest slice{intersection(batch, {first, first + stride}), trained_->has_masks(),
                             true};
    const Batch part = batches_.gather(step, slice, /*pins=*/false);
    std::ranges::transform(counted_.second, trained_->count_divisors(part.inputs, part.targets),
                           counted_.second.begin(), std::plus());
  }
  return counted_.second;
}

Batch Loader::next(int64_t step, const SliceRequest& slice) {
  Loaded loaded = prefetcher_ ? prefetcher_->next() : gather(step, slice);
  loaded.upload.receive();
  return std::move(loaded.batch);
}

}  // namespace abreast::engine
