#pragma once

#include <functional>
#include <optional>

#include "base/random.h"
#include "core/data/order.h"
#include "train/loss/objective.h"

namespace abreast::engine {

// The inputs or the targets may be empty if the slice did not ask for them.
struct Batch {
  Tensors inputs;
  Targets targets;
  std::function<void(const Tensors& outputs)> hook;  // may be empty
};

struct BatchShape {
  int64_t samples = 0;
  int64_t length = 0;  // that its sequences are padded to, if that varies
};

// Calls change(tensor) on each that is defined.
void for_each_tensor(Batch& batch, const std::function<void(at::Tensor&)>& change);
Batch rows_of(Batch batch, Range rows);
// The number of samples. Throws unless all the batch's tensors have that many rows.
int64_t size_of(Batch batch);

// A data set, wherever it comes from. It gives either any samples, or whole batches in turn.
struct Source {
  struct Request {
    std::vector<int64_t> samples;
    SliceRequest slice;
    RandomKey random;    // depends on the seed and the epoch alone
    bool pins = false;   // whether pinned memory would save a copy
    int64_t length = 0;  // of the whole batch; see BatchShape
  };

  Samples samples;
  std::function<Batch(const Request&)> fetch;
  bool allows_threads = false;  // whether `fetch` may run ahead on a thread of its own
  // If the samples are sequences that differ in length. `random` is that of the requests.
  std::function<int64_t(int64_t sample, RandomKey random)> length_of;
  int64_t length_multiple = 1;

  // Every worker asks for every batch. Those of an epoch come in order, but maybe not from its
  // start.
  std::function<Batch(int64_t epoch, int64_t index)> batch;
  int64_t batches = 0;

  // The first two samples, or the first batch.
  Batch example() const;
};

// The global batches of a source, in the order that a job takes them.
class Batches {
 public:
  Batches(const Source& source, int64_t batch_size, uint64_t seed, bool shuffles);

  bool allows_threads() const { return source_.allows_threads; }
  int64_t steps_per_epoch() const { return order_ ? order_->steps_per_epoch() : source_.batches; }
  // Steps count from 0 and run on through the epochs.
  int64_t size_of(int64_t step) {
    return order_ ? order_->size_of(step) : abreast::engine::size_of(whole(step));
  }
  // This alone may be called while another thread gathers.
  BatchShape shape_of(int64_t step);
  // On the host.
  Batch gather(int64_t step, const SliceRequest& slice, bool pins);

 private:
  const Batch& whole(int64_t step);
  int64_t length_of(BatchOrder& order, int64_t step) const;

  const Source& source_;
  RandomKey random_;
  std::optional<BatchOrder> order_;
  std::optional<BatchOrder> order_for_lengths_;
  std::pair<int64_t, Batch> last_{-1, {}};
};

}  // namespace abreast::engine
