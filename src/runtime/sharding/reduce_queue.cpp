#include "runtime/sharding/reduce_queue.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/empty_like.h>

namespace abreast::engine::sharding {

void ReduceQueue::add(Reduction reduction) {
  if (group_ == nullptr) return;
  PooledStorage& sum = *reduction.sum;
  const Range own = sum.layout()->own();
  sum.set_reducing(false);  // earlier terms need not have arrived
  const at::Tensor shard =
      elements_of(sum.write(), own.begin, intersection(reduction.elements, own));
  sum.set_reducing(true);
  // A piece of a table may lie on one rank, which then receives it from all the others.
  int64_t most_held = 0;
  for (const Range held : sum.layout()->ranges)
    most_held = std::max(most_held, intersection(reduction.elements, held).size());
  waiting_bytes_ += most_held * group_->size() * reduction.terms.element_size();
  waiting_.push_back({std::move(reduction), shard});
  if (waiting_bytes_ < window_bytes_ / 4) return;
  // A bucket takes as much again for what it receives.
  const bool may_travel = waiting_bytes_ <= window_bytes_;
  start();
  if (!may_travel) land();
}

void ReduceQueue::finish() {
  if (waiting_.empty() && travelling_.empty()) return;
  start();
  for (const Started& started : travelling_) started.reduction.sum->set_reducing(false);
  land();
}

void ReduceQueue::start() {
  land();
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (auto& [reduction, shard, terms] : waiting_) {
    const auto terms_for = [&reduction = reduction](int rank) {
      const Range held = reduction.sum->layout()->ranges[rank];
      return elements_of(reduction.terms, reduction.elements.begin,
                         intersection(reduction.elements, held));
    };
    const at::Tensor own = terms_for(group_->rank());
    for (int peer = 0; peer < group_->size(); ++peer) {
      terms.push_back(peer == group_->rank() ? own : at::empty_like(own));
      if (peer == group_->rank()) continue;
      if (own.numel() > 0) receives.push_back({peer, terms.back().view(at::kByte)});
      if (const at::Tensor theirs = terms_for(peer); theirs.numel() > 0)
        sends.push_back({peer, theirs.view(at::kByte)});
    }
  }
  travelling_ = std::exchange(waiting_, {});
  waiting_bytes_ = 0;
  work_ = group_->exchange(sends, receives);
}

void ReduceQueue::land() {
  work_.wait();
  std::vector<Started> together;
  for (Started& started : std::exchange(travelling_, {})) {
    const at::ScalarType type = started.shard.scalar_type();
    if (replicas_ != nullptr || type != wide_type(type) || started.reduction.sum->is_on_host()) {
      add_up_widely(started);
      continue;
    }
    const auto has_same_sum = [&](const Started& other) {
      return other.reduction.sum == started.reduction.sum;
    };
    if (std::ranges::any_of(together, has_same_sum)) add_up(std::exchange(together, {}));
    together.push_back(std::move(started));
  }
  if (!together.empty()) add_up(together);
}

void ReduceQueue::add_up(const std::vector<Started>& bucket) const {
  for (int rank = 0; rank < group_->size(); ++rank) {
    std::vector<at::Tensor> shards;
    std::vector<at::Tensor> terms;
    for (const Started& started : bucket) {
      shards.push_back(started.shard);
      terms.push_back(started.terms[rank]);
    }
    at::_foreach_add_(shards, terms);
  }
}

void ReduceQueue::add_up_widely(const Started& started) const {
  const auto& [reduction, shard, terms] = started;
  const at::ScalarType wide = wide_type(shard.scalar_type());
  // The wide copies are made a block at a time, so that they take only a part of the window.
  const int64_t block = std::max<int64_t>(1 << 12, window_bytes_ / 32);
  for (int64_t first = 0; first < shard.numel(); first += block) {
    const auto part = [&](const at::Tensor& flat) { return flat.slice(0, first, first + block); };
    const at::Tensor total = part(terms.front()).to(wide, /*non_blocking=*/false, /*copy=*/true);
    for (const at::Tensor& term : std::span(terms).subspan(1)) total.add_(part(term));
    if (replicas_ != nullptr) replicas_->all_reduce(total.view(c10::toRealValueType(wide))).wait();
    part(shard).add_(total.to(shard.device(), shard.scalar_type()));
  }
}

}  // namespace abreast::engine::sharding
