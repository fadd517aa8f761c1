#include "train/checkpoint/best_weights.h"

#include <ATen/ops/from_blob.h>
#include <fcntl.h>

#include <cerrno>

#include "base/error.h"

namespace abreast::engine {

BestWeights::BestWeights(const Graph& graph, const ParameterStore& store)
    : store_(store), values_(graph.parameters.size()) {
  const Descriptor file = temporary_file();
  // All the space is allocated now, because a disk that fills under a mapping kills the process.
  errno = posix_fallocate(file.get(), 0, std::max<int64_t>(1, store.weight_bytes()));
  if (errno != 0)
    throw bad_input("--keep-best: cannot keep the weights in TMPDIR: {}", errno_text());
  mapping_ = Mapping(file.get(), Mapping::Access::write);
  char* next = mapping_.data();
  for (ParameterId id = 0; id < std::ssize(values_); ++id) {
    if (!store.value(id).defined()) continue;
    values_[id] = at::from_blob(next, {store.value(id).numel()});
    next += values_[id].nbytes();
  }
}

void BestWeights::keep() const {
  for (ParameterId id = 0; id < std::ssize(values_); ++id) {
    if (values_[id].defined()) values_[id].copy_(store_.value(id).view(-1));
  }
}

void BestWeights::restore() const {
  for (ParameterId id = 0; id < std::ssize(values_); ++id) {
    if (values_[id].defined()) store_.value(id).view(-1).copy_(values_[id]);
  }
}

StateRun BestWeights::run(ParameterId id) const {
  StateRun run = store_.run(id);
  if (run.tensor.defined()) run.tensor = values_[id];
  return run;
}

}  // namespace abreast::engine
