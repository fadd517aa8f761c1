#include "train/data/source.h"
#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {

void for_each_tensor(Batch& batch, const std::function<void(at::Tensor&)>& change) {
  for (Tensors* tensors : {&batch.inputs, &batch.targets.labels, &batch.targets.weights}) {
    for (at::Tensor& tensor : *tensors) {
      if (tensor.defined()) change(tensor);
    }
  }
}

Batch rows_of(Batch batch, Range rows) {
  for_each_tensor(batch,
                  [&](at::Tensor& tensor) { tensor = tensor.narrow(0, rows.begin, rows.size()); });
  return batch;
}

int64_t size_of(Batch batch) {
  const int64_t size = batch.inputs.at(0).dim() == 0 ? 0 : batch.inputs[0].size(0);
  for_each_tensor(batch, [&](const at::Tensor& tensor) {
    if (size > 0 && tensor.dim() > 0 && tensor.size(0) == size) return;
    throw bad_input("a batch of {} has a tensor of shape {}", format_count(size, "sample"),
                    format_shape(tensor.sizes().vec()))
        .with_hint("each tensor must have the samples as its first axis");
  });
  return size;
}

Batch Source::example() const {
  if (batch) return batch(0, 0);
  const Range first{0, std::min<int64_t>(2, count_of(samples))};
  return Batches(*this, first.size(), 0, /*shuffles=*/false)
      .gather(0, {first, true, true}, /*pins=*/false);
}

Batches::Batches(const Source& source, int64_t batch_size, uint64_t seed, bool shuffles)
    : source_(source), random_(RandomKey(seed).with("data")) {
  if (source.batch) return;
  BatchOrder::Length length;
  if (source.length_of) {
    length = [&source, random = random_](int64_t epoch, int64_t sample) {
      return source.length_of(sample, random.with(epoch));
    };
  }
  order_.emplace(source.samples, batch_size, shuffles ? std::optional(seed) : std::nullopt, length);
  if (length) order_for_lengths_ = order_;
}

int64_t Batches::length_of(BatchOrder& order, int64_t step) const {
  if (!source_.length_of) return 0;
  int64_t longest = 1;
  for (const int64_t sample : order.samples_of(step, {0, order.size_of(step)}))
    longest = std::max(longest, source_.length_of(sample, random_.with(step / steps_per_epoch())));
  return round_up(longest, source_.length_multiple);
}

BatchShape Batches::shape_of(int64_t step) {
  return {size_of(step), order_for_lengths_ ? length_of(*order_for_lengths_, step) : 0};
}

const Batch& Batches::whole(int64_t step) {
  if (last_.first != step)
    last_ = {step, source_.batch(step / source_.batches, step % source_.batches)};
  return last_.second;
}

Batch Batches::gather(int64_t step, const SliceRequest& slice, bool pins) {
  if (!order_) return rows_of(whole(step), slice.positions);
  return source_.fetch({order_->samples_of(step, slice.positions), slice,
                        random_.with(step / steps_per_epoch()), pins, length_of(*order_, step)});
}

}  // namespace abreast::engine
