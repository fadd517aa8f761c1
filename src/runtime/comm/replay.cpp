#include "runtime/comm/replay.h"

#include <ATen/ops/stack.h>

namespace abreast::engine {

ReplayCommunicator::ReplayCommunicator(Communicator* replicas, int micro_batches)
    : Communicator(0, micro_batches * (replicas != nullptr ? replicas->size() : 1)),
      replicas_(replicas) {}

bool ReplayCommunicator::replay(const at::Tensor& mine, const at::Tensor& result, bool is_sum) {
  const size_t index = next_++;
  if (index < results_.size()) result.view(-1).copy_(results_[index].view(-1));
  if (index == results_.size()) {
    parts_.push_back(mine.clone());
    is_sum_ = is_sum;
  }
  return index < results_.size();
}

Work ReplayCommunicator::start_all_reduce(const at::Tensor& tensor) {
  replay(tensor, tensor, /*is_sum=*/true);
  return {};
}

// Until the result is known, the run goes on with numbers that are at least finite.
Work ReplayCommunicator::start_all_gather(const at::Tensor& mine, const at::Tensor& all) {
  if (!replay(mine, all, /*is_sum=*/false)) all.view({size(), -1}).copy_(mine.view({1, -1}));
  return {};
}

Work ReplayCommunicator::start_broadcast(const at::Tensor& /*tensor*/, int /*root*/) {
  throw internal_error("micro-batches cannot broadcast to each other");
}

Work ReplayCommunicator::start_exchange(const std::vector<Transfer>& /*sends*/,
                                        const std::vector<Transfer>& /*receives*/) {
  throw internal_error("micro-batches cannot send to each other");
}

bool ReplayCommunicator::end_sweep() {
  if (parts_.empty()) return false;
  const at::Tensor mine = at::stack(std::exchange(parts_, {}));
  at::Tensor& result = results_.emplace_back(is_sum_ ? mine.sum(0) : mine);
  if (replicas_ == nullptr) return true;
  if (is_sum_) {
    replicas_->all_reduce(result).wait();
  } else {
    result = mine.new_empty({replicas_->size(), mine.numel()});
    replicas_->all_gather(mine, result).wait();
  }
  return true;
}

}  // namespace abreast::engine
