#pragma once

#include "runtime/comm/communicator.h"

namespace abreast::engine {

// A group whose members are the micro-batches of some replicas. A replica's micro-batches run one
// after another, so none can wait for the rest in a collective. Instead they all run repeatedly.
// Each sweep collects their inputs to one more collective, and later sweeps get its result.
class ReplayCommunicator final : public Communicator {
 public:
  // `replicas` is null if there is only this one.
  ReplayCommunicator(Communicator* replicas, int micro_batches);

  bool mixes_devices() const override { return replicas_ != nullptr && replicas_->mixes_devices(); }

  void begin_run() { next_ = 0; }
  // Whether every collective of this run has had its true result. If not, what the run computed
  // must be discarded.
  bool is_exact() const { return next_ <= results_.size(); }
  // All replicas call it after each sweep. Returns whether another is needed.
  bool end_sweep();

 private:
  Work start_all_reduce(const at::Tensor& tensor) override;
  Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) override;
  Work start_broadcast(const at::Tensor& tensor, int root) override;
  Work start_exchange(const std::vector<Transfer>& sends,
                      const std::vector<Transfer>& receives) override;
  // Fills `result` and returns true, if it is known.
  bool replay(const at::Tensor& mine, const at::Tensor& result, bool is_sum);

  Communicator* replicas_;
  std::vector<at::Tensor> results_;
  size_t next_ = 0;
  std::vector<at::Tensor> parts_;  // of the first collective that has no result yet
  bool is_sum_ = false;
};

}  // namespace abreast::engine
