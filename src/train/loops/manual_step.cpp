#include "train/loops/manual_step.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "train/checkpoint/checkpoint.h"

namespace abreast::engine {
namespace {

// The first worker holds the only row, and so counts whatever all of them know alike.
sharding::PartitionPtr ranks_of(ProgramWorker& program) {
  std::vector<int64_t> shares(program.worker().active.size());
  shares.front() = 1;
  return program.partition(shares);
}

}  // namespace

ManualStep::ManualStep(UserLoop& loop, Tensors tensors)
    : loop_(loop),
      model_(loop.trainer().model()),
      tensors_(std::move(tensors)),
      reducer_(model_, tensors_, ranks_of(loop.program()),
               [&loop] { loop.program().desync_check(SyncPoint::backward); }) {}

std::vector<int64_t> ManualStep::shares_of(int64_t size) const {
  std::vector<int64_t> shares;
  for (const Range rows : share_positions(model_.plan().stages.front(), {0, size}))
    shares.push_back(rows.size());
  return shares;
}

uint64_t ManualStep::begin(const sharding::PartitionPtr& batch, double fingerprint) {
  loop_.begin_step(fingerprint, /*may_save=*/true);
  reducer_.prepare();
  batch_ = batch;
  scope_.emplace(batch->rows().size() > 1 ? batch : nullptr);
  return loop_.trainer().step_random().bits(0);
}

void ManualStep::add_loss(const UserScore& loss) {
  const auto number = [&](const at::Tensor& values) {
    return sharding::whole(values.detach().sum(), "the loss")
        .to(model_.worker().device, at::kDouble);
  };
  const at::Tensor value = number(loss.value);
  const at::Tensor count =
      loss.count.defined() ? number(loss.count) : value.new_full({}, batch_->size());
  losses_.push_back(at::stack({loss.count.defined() ? value : value.mul(count), count}));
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
  bool has_bad_loss = false;
  for (const at::Tensor& loss : std::exchange(losses_, {})) {
    const at::Tensor sums = at::constant_pad_nd(loss.cpu(), {0, 2});  // with no requests
    const bool is_bad = !std::isfinite(sums[0].item<double>());
    loop_.trainer().add_metrics(is_bad ? sums.zero_() : sums);
    has_bad_loss |= is_bad;
  }
  if (has_bad_loss) check_finite(model_);
  loop_.end_step(batch_->size(), marks);
}

}  // namespace abreast::engine
