#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "base/prefetcher.h"
#include "runtime/device/transfers.h"
#include "train/data/source.h"

namespace abreast::engine {

// Brings what a worker wants of each batch to its device. If the source allows it, another thread
// gathers the batches and uploads them ahead of their use.
class Loader {
 public:
  // The steps must lie within one epoch, and nothing else may gather from `batches` meanwhile.
  // `trained` is the objective if these are training steps.
  Loader(Batches& batches, Range steps,
         const std::function<std::vector<SliceRequest>(int64_t batch_size)>& slices,
         c10::Device device, const Objective* trained);

  // The calls must come in the order of the steps, and of the slices within each.
  Batch next(int64_t step, const SliceRequest& slice);

 private:
  struct Loaded {
    Batch batch;
    Upload upload;
  };

  Loaded gather_ahead(int64_t index);
  Loaded gather(int64_t step, const SliceRequest& slice);
  const std::vector<double>& divisors(int64_t step, int64_t stride);

  Batches& batches_;
  Range steps_;
  std::vector<SliceRequest> slices_;
  std::vector<SliceRequest> last_slices_;  // the last batch may be short
  c10::Device device_;
  const Objective* trained_;
  std::pair<int64_t, std::vector<double>> counted_{-1, {}};  // a step, and its divisors
  std::optional<Prefetcher<Loaded>> prefetcher_;
};

}  // namespace abreast::engine
