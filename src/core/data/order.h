#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "base/random.h"
#include "core/data/array.h"

namespace abreast::engine {

// Which samples make up each global batch. It knows nothing of devices, so every plan sees the
// same batches: each sample once an epoch, and a short last batch rather than a padded one.
class BatchOrder {
 public:
  using Length = std::function<int64_t(int64_t epoch, int64_t sample)>;

  // Without a seed the samples keep their order. With lengths too, each batch has similar ones.
  BatchOrder(Samples samples, int64_t batch_size, std::optional<uint64_t> shuffle_seed,
             Length length = {});

  int64_t steps_per_epoch() const { return divide_up(count_, batch_size_); }
  // Steps count from 0 and run on through the epochs.
  int64_t size_of(int64_t step) const;
  // The samples at these positions of a step's batch.
  std::vector<int64_t> samples_of(int64_t step, Range positions);

 private:
  int64_t sample_at(int64_t index) const;
  void shuffle(int64_t epoch);
  void group_by_length(int64_t epoch, RandomKey key);

  Samples samples_;
  std::vector<int64_t> starts_;  // of each run, among those that are taken
  int64_t count_ = 0;
  int64_t batch_size_;
  std::optional<uint64_t> seed_;
  Length length_;
  int64_t shuffled_epoch_ = -1;
  std::vector<int64_t> shuffled_;
};

}  // namespace abreast::engine
