#include "runtime/sharding/partition.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>
#include <numeric>

namespace abreast::engine::sharding {

Work MeshCommunicator::start_all_reduce(const at::Tensor& tensor) {
  const at::Tensor sent = tensor.to(device_.value_or(tensor.device()));
  group_.all_reduce(sent).wait();
  if (!sent.is_same(tensor)) tensor.copy_(sent);
  return {};
}

Work MeshCommunicator::start_all_gather(const at::Tensor& mine, const at::Tensor& all) {
  const at::Tensor sent = mine.to(device_.value_or(mine.device()));
  const at::Tensor received = sent.is_same(mine) ? all : sent.new_empty(all.sizes());
  group_.all_gather(sent, received).wait();
  if (!received.is_same(all)) all.copy_(received);
  return {};
}

Work MeshCommunicator::start_broadcast(const at::Tensor& /*tensor*/, int /*root*/) {
  throw internal_error("sharded tensors are never broadcast");
}

Work MeshCommunicator::start_exchange(const std::vector<Transfer>& /*sends*/,
                                      const std::vector<Transfer>& /*receives*/) {
  throw internal_error("sharded tensors are never sent");
}

MeshCommunicator Mesh::communicator(std::string_view operation,
                                    std::optional<uint64_t> signature) const {
  if (has_ended) {
    throw Error(Failure::user,
                "{} needs a tensor whose rows lay on the other workers, and that was too large to "
                "gather when they left",
                operation)
        .with_hint("compute what you need from it before loop.finish()");
  }
  if (before_collective) before_collective(is_in_backward() ? std::nullopt : signature);
  if (group != nullptr) return {*group, device};
  throw Error(Failure::user,
              "{} needs the whole batch, but the plan runs micro-batches one after another, since "
              "the code treated the samples apart when it was tried before training",
              operation)
      .with_hint("have the code take this path from its first call on, or use a smaller batch");
}

Partition::Partition(std::shared_ptr<const Mesh> mesh, std::vector<Range> rows)
    : mesh_(std::move(mesh)), rows_(std::move(rows)) {
  static std::atomic<int64_t> count = 0;
  number_ = ++count;
  for (const Range range : rows_) size_ += range.size();
}

int64_t Partition::largest_share() const {
  return std::ranges::max(rows_, {}, &Range::size).size();
}

bool Partition::operator==(const Partition& other) const {
  return this == &other || (mesh_->group == other.mesh_->group &&
                            mesh_->rank == other.mesh_->rank && rows_ == other.rows_);
}

PartitionPtr Partition::with_shares(std::span<const int64_t> shares) const {
  std::vector<size_t> order(rows_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t rank) { return rows_[rank].begin; });
  std::vector<Range> rows(rows_.size());
  int64_t next = 0;
  for (const size_t rank : order) {
    rows[rank] = {next, next + shares[rank]};
    next = rows[rank].end;
  }
  return std::make_shared<Partition>(mesh_, std::move(rows));
}

PartitionPtr Partition::scaled_to(int64_t size) const {
  std::vector<double> weights(rows_.size());
  std::ranges::transform(rows_, weights.begin(), &Range::size);
  return with_shares(apportion(size, weights));
}

std::vector<Range> ranges_of(std::span<const int64_t> sizes) {
  std::vector<Range> ranges;
  for (const int64_t size : sizes) {
    const int64_t begin = ranges.empty() ? 0 : ranges.back().end;
    ranges.push_back({begin, begin + size});
  }
  return ranges;
}

bool is_in_backward() {
  return torch::autograd::get_current_graph_task_id() >= 0;
}

}  // namespace abreast::engine::sharding
