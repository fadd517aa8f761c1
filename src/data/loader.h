#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "data/prefetcher.h"
#include "data/source.h"

namespace abreast {

// Brings what a worker wants of each batch to its device. It gathers in the background, if the
// source allows that. For an accelerator it gathers into pinned memory, from which the copy to the
// device does not hold up the host.
class Loader {
 public:
  // The steps must lie within one epoch, and nothing else may gather from `batches` meanwhile.
  // `trained` is the objective if these are training steps.
  Loader(Batches& batches, Range steps,
         const std::function<std::vector<Want>(int64_t batch_size)>& wants, c10::Device device,
         const Objective* trained);

  // The calls must come in the order of the steps, and of the wants within each.
  Portion next(int64_t step, const Want& want);

 private:
  Portion gather_ahead(int64_t index);
  Portion gather(int64_t step, const Want& want);
  const std::vector<double>& divisors(int64_t step, int64_t stride);

  Batches& batches_;
  Range steps_;
  std::vector<Want> wants_;
  std::vector<Want> last_wants_;  // the last batch may be short
  c10::Device device_;
  const Objective* trained_;
  std::pair<int64_t, std::vector<double>> counted_{-1, {}};  // a step, and its divisors
  std::optional<Prefetcher<Portion>> prefetcher_;
};

}  // namespace abreast
