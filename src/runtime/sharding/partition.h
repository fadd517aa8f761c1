#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/shape.h"
#include "runtime/comm/communicator.h"

namespace abreast::engine::sharding {

// A group's collectives, for tensors on any device. A script may well move a batch from its GPU to
// the host, and read it there.
class MeshCommunicator final : public Communicator {
 public:
  MeshCommunicator(Communicator& group, std::optional<c10::Device> device)
      : Communicator(group.rank(), group.size()), group_(group), device_(device) {}

  void confirm() override { group_.confirm(); }
  bool mixes_devices() const override { return group_.mixes_devices(); }

 private:
  Work start_all_reduce(const at::Tensor& tensor) override;
  Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) override;
  Work start_broadcast(const at::Tensor& tensor, int root) override;
  Work start_exchange(const std::vector<Transfer>& sends,
                      const std::vector<Transfer>& receives) override;

  Communicator& group_;
  std::optional<c10::Device> device_;
};

// The ranks that hold a batch between them. A rank is a worker, or one micro-batch of a worker.
struct Mesh {
  // It is null if the ranks do not run together, and so cannot communicate.
  Communicator* group = nullptr;
  int rank = 0;
  std::optional<c10::Device> device;  // whose tensors the group takes
  // Whether a sum over the batch stays partial until it is needed. In a backward pass it always
  // does. Otherwise it is reduced at once, so that a script may read its loss in one worker alone.
  bool defers_sums = false;
  // Whether a new tensor with an axis as long as the batch is taken to have a row for each sample.
  // If it has none, that costs a gather, which micro-batches cannot afford.
  bool divides_new_tensors = true;
  bool has_local_batch_norm = false;
  bool has_ended = false;  // the other ranks have left
  // It is called before each collective. The ranks may compare the signature, if there is one.
  std::function<void(std::optional<uint64_t> signature)> before_collective;

  // For one collective. `operation` is named in the error if the ranks cannot communicate. The
  // signature is a hash of what a script has asked for, in which one worker might be alone.
  MeshCommunicator communicator(std::string_view operation,
                                std::optional<uint64_t> signature = {}) const;
};

// Which rows of a batch each rank of a mesh holds. Any of the ranges may be empty.
class Partition {
 public:
  Partition(std::shared_ptr<const Mesh> mesh, std::vector<Range> rows);

  const Mesh& mesh() const { return *mesh_; }
  const std::vector<Range>& rows() const { return rows_; }
  Range own() const { return rows_[mesh_->rank]; }
  int64_t size() const { return size_; }
  int64_t largest_share() const;
  // The rank that holds the first row counts whatever all ranks know alike.
  bool is_first() const { return own().begin == 0 && !own().empty(); }
  bool is_newer_than(const Partition& other) const { return number_ > other.number_; }
  bool operator==(const Partition& other) const;

  // Another batch on the same ranks, in the same order, with these numbers of rows.
  std::shared_ptr<const Partition> with_shares(std::span<const int64_t> shares) const;
  // The same, in proportion to this one's shares.
  std::shared_ptr<const Partition> scaled_to(int64_t size) const;

 private:
  std::shared_ptr<const Mesh> mesh_;
  std::vector<Range> rows_;
  int64_t size_ = 0;
  int64_t number_;
};

using PartitionPtr = std::shared_ptr<const Partition>;

// Consecutive ranges of these sizes.
std::vector<Range> ranges_of(std::span<const int64_t> sizes);

// How one axis of a tensor is divided. The axis may hold more than the batch: its positions run
// through (groups, rows, unit), as when (time, batch, heads) has been flattened.
struct Placement {
  PartitionPtr partition;
  int64_t axis = 0;
  int64_t groups = 1;
  int64_t unit = 1;

  int64_t size_for(int64_t rows) const { return groups * rows * unit; }
  int64_t size() const { return size_for(partition->size()); }
  int64_t local_size() const { return size_for(partition->own().size()); }
  Placement on_axis(int64_t other) const { return {partition, other, groups, unit}; }
  bool operator==(const Placement& other) const {
    return axis == other.axis && groups == other.groups && unit == other.unit &&
           *partition == *other.partition;
  }
};

// Whether this thread is running an autograd node.
bool is_in_backward();

}  // namespace abreast::engine::sharding
