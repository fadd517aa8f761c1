#include "train/loops/manual_step.h"

namespace abreast::engine {

ManualStep::ManualStep(UserLoop& loop, Tensors tensors)
    : loop_(loop),
      model_(loop.trainer().model()),
      tensors_(std::move(tensors)),
      reducer_(model_, tensors_, loop.program().ranks(),
               [&loop] { loop.program().desync_check(SyncPoint::backward); }) {}

std::vector<int64_t> ManualStep::shares_of(int64_t size) const {
  return share_sizes(model_.plan().stages.front(), size);
}

uint64_t ManualStep::begin(const sharding::PartitionPtr& batch, double fingerprint, bool may_save) {
  loop_.begin_step(fingerprint, may_save);
  reducer_.prepare();
  batch_ = batch;
  scope_.emplace(batch->rows().size() > 1 ? batch : nullptr);
  return loop_.trainer().step_random().bits(0);
}

void ManualStep::add_loss(const UserScore& loss) {
  const auto total = [](const at::Tensor& values) {
    if (!values.defined()) return values;
    return sharding::whole(values.dim() == 0 ? values.detach() : values.detach().sum(), "the loss");
  };
  loop_.trainer().add_loss(total(loss.value), total(loss.count), batch_->size());
}

void ManualStep::pause() {
  scope_.reset();
  loop_.program().return_to_program();
}

void ManualStep::end(bool marks) {
  scope_.reset();
  // The program may have given a parameter other memory, as `p.data = p.data.clamp(...)` does.
  for (ParameterId id = 0; id < std::ssize(tensors_); ++id) {
    const at::Tensor& value = model_.store().value(id);
    if (!tensors_[id].is_set_to(value)) tensors_[id].set_data(value.copy_(tensors_[id].detach()));
  }
  model_.executor().average_statistics(static_cast<double>(batch_->own().size()) /
                                       static_cast<double>(batch_->size()));
  loop_.trainer().check_skipped_losses();
  loop_.end_step(batch_->size(), marks);
}

}  // namespace abreast::engine
