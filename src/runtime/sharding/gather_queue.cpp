#include "runtime/sharding/gather_queue.h"

#include <ATen/ops/empty.h>

namespace abreast::engine::sharding {

GatherQueue::Key GatherQueue::key_of(const GatherRequest& request) {
  return {request.source->number(), request.elements.begin, request.elements.end, request.type,
          request.is_in_backward};
}

bool GatherQueue::has_begun(const GatherRequest& request) const {
  return std::ranges::count(ahead_, key_of(request), &Gather::key) > 0;
}

std::vector<GatherQueue::Gather> GatherQueue::start(
    const std::vector<GatherRequest>& bucket) const {
  const auto work = std::make_shared<Work>();
  std::vector<Gather> gathers;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (const GatherRequest& request : bucket) {
    const auto& [source, elements, type, is_in_backward] = request;
    const ShardLayout& layout = *source->layout();
    const at::Tensor values =
        at::empty({elements.size()}, at::TensorOptions(type).device(source->device()));
    gathers.push_back({key_of(request), values, work});
    if (group_ == nullptr) {
      values.fill_(c10::isFloatingType(type) ? 0.01 : 0);
      continue;
    }
    const Range own = intersection(elements, layout.own());
    const at::Tensor mine = elements_of(values, elements.begin, own)
                                .copy_(elements_of(source->read(), layout.own().begin, own));
    for (int peer = 0; peer < group_->size(); ++peer) {
      if (peer == group_->rank()) continue;
      const Range theirs = intersection(elements, layout.ranges[peer]);
      if (!own.empty()) sends.push_back({peer, mine.view(at::kByte)});
      if (!theirs.empty())
        receives.push_back({peer, elements_of(values, elements.begin, theirs).view(at::kByte)});
    }
  }
  if (group_ != nullptr) *work = group_->exchange(sends, receives);
  return gathers;
}

at::Tensor GatherQueue::fetch(const GatherRequest& request) const {
  const Gather gather = start({request}).front();
  gather.work->wait();
  return gather.values;
}

at::Tensor GatherQueue::pop() {
  const Gather first = std::move(ahead_.front());
  ahead_.pop_front();
  ahead_bytes_ -= static_cast<int64_t>(first.values.nbytes());
  first.work->wait();
  return first.values;
}

void GatherQueue::clear() {
  while (!ahead_.empty()) pop();
}

at::Tensor GatherQueue::take(const GatherRequest& request) {
  constexpr size_t kMostRemembered = 1 << 16;
  const Key key = key_of(request);
  if (successors_.size() > kMostRemembered) successors_.clear();
  // An update nearly always comes between a backward pass and the next forward pass.
  if (std::get<bool>(last_.second) && !request.is_in_backward) {
    last_ = {};
  } else {
    successors_.insert_or_assign(last_, request);
  }
  last_ = {last_.second, key};
  while (!ahead_.empty() && ahead_.front().key != key) pop();
  at::Tensor values = ahead_.empty() ? fetch(request) : pop();
  if (ahead_bytes_ <= window_bytes_ / 2) look_ahead();
  return values;
}

void GatherQueue::look_ahead() {
  constexpr size_t kMostAhead = 64;  // a small model's requests would go round and round
  Context context = last_;
  for (const Gather& gather : ahead_) context = {context.second, gather.key};
  std::vector<GatherRequest> bucket;
  while (ahead_.size() <= kMostAhead / 2 && ahead_.size() + bucket.size() < kMostAhead) {
    const auto next = successors_.find(context);
    if (next == successors_.end() || ahead_bytes_ + next->second.bytes() > window_bytes_) break;
    bucket.push_back(next->second);
    ahead_bytes_ += next->second.bytes();
    context = {context.second, key_of(next->second)};
  }
  std::ranges::move(start(bucket), std::back_inserter(ahead_));
}

}  // namespace abreast::engine::sharding
