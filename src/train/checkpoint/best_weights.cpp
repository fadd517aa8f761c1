#include "train/checkpoint/best_weights.h"

#include <ATen/ops/from_blob.h>
#include <fcntl.h>

#include <cerrno>

#include "base/error.h"

namespace abreast::engine {

BestWeights::BestWeights(const Graph& graph, const ParameterStore& store)
    : store_(store), values_(graph.parameters.size()) {
  constexpr int64_t kAlignment = 16;
  const Descriptor file = temporary_file();
  // All the space is allocated now, because a disk that fills under a mapping kills the process.
  errno =
      posix_fallocate(file.get(), 0, store.weight_bytes() + kAlignment * (1 + std::ssize(values_)));
  if (errno != 0)
    throw bad_input("--keep-best: cannot keep the weights in TMPDIR: {}", errno_text());
  mapping_ = Mapping(file.get(), Mapping::Access::write);
  char* next = mapping_.data();
  for (ParameterId id = 0; id < std::ssize(values_); ++id) {
    const at::Tensor own = store.own_run(id).tensor;
    if (!own.defined()) continue;
    values_[id] = at::from_blob(next, own.sizes(), own.scalar_type());
    next += round_up(static_cast<int64_t>(own.nbytes()), kAlignment);
  }
}

void BestWeights::keep() const {
  for (ParameterId id = 0; id < std::ssize(values_); ++id) {
    if (values_[id].defined()) values_[id].copy_(store_.own_run(id).tensor);
  }
}

void BestWeights::restore() const {
  for (ParameterId id = 0; id < std::ssize(values_); ++id) {
    if (values_[id].defined()) store_.own_run(id).tensor.copy_(values_[id]);
  }
}

std::vector<StateRun> BestWeights::runs(ParameterId id) const {
  std::vector<StateRun> runs = store_.runs(id);
  for (StateRun& run : runs) {
    if (run.tensor.defined()) run.tensor = values_[id];
  }
  return runs;
}

}  // namespace abreast::engine
