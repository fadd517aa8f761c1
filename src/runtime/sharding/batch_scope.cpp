#include "runtime/sharding/batch_scope.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include <mutex>

namespace abreast::engine::sharding {
namespace {

std::mutex scope_mutex;
PartitionPtr scope_partition;
std::thread::id scope_thread;
std::weak_ptr<const Partition> last_batch;
// The autograd nodes that were made while this batch's scope was suspended. Code that one of them
// recomputes works on a rank's own rows.
std::vector<Range> suspended_nodes;
std::vector<int64_t> suspensions;  // the first node of each that is open

int64_t next_node() {
  return static_cast<int64_t>(at::sequence_number::peek());
}

bool is_recomputing_batch() {
  const auto node = torch::autograd::get_current_node();
  return node && std::ranges::none_of(suspended_nodes, [&](Range nodes) {
           return nodes.contains(static_cast<int64_t>(node->sequence_nr()));
         });
}

}  // namespace

BatchScope::BatchScope(PartitionPtr partition) {
  const std::scoped_lock lock(scope_mutex);
  if (partition && partition != last_batch.lock()) suspended_nodes.clear();
  if (partition) last_batch = partition;
  suspensions.push_back(next_node());
  outer_ = std::exchange(scope_partition, std::move(partition));
  outer_thread_ = std::exchange(scope_thread, std::this_thread::get_id());
}

BatchScope::~BatchScope() {
  const std::scoped_lock lock(scope_mutex);
  if (outer_ && !scope_partition && !is_in_backward())
    suspended_nodes.push_back({suspensions.back(), next_node()});
  suspensions.pop_back();
  scope_partition = std::move(outer_);
  scope_thread = outer_thread_;
}

PartitionPtr BatchScope::current() {
  const std::scoped_lock lock(scope_mutex);
  const bool applies =
      is_in_backward() ? is_recomputing_batch() : scope_thread == std::this_thread::get_id();
  return applies ? scope_partition : nullptr;
}

PartitionPtr BatchScope::for_plain_inputs() {
  PartitionPtr batch = c10::GradMode::is_enabled() ? current() : nullptr;
  return batch && batch->size() > 1 && batch->mesh().divides_new_tensors ? batch : nullptr;
}

}  // namespace abreast::engine::sharding
