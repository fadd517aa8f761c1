#include "runtime/sharding/batch_scope.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include <map>
#include <mutex>

namespace abreast::engine::sharding {
namespace {

std::mutex scope_mutex;
PartitionPtr scope_partition;
std::thread::id scope_thread;
// The latest runs of autograd nodes that were made while a scope was suspended, by their ends. Code
// that one of them recomputes works on a rank's own rows.
std::map<int64_t, Range> suspended_nodes;
constexpr size_t kMostSuspensions = 1 << 16;
std::vector<int64_t> suspensions;  // the first node of each that is open

int64_t next_node() {
  return static_cast<int64_t>(at::sequence_number::peek());
}

bool is_recomputing_batch() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return false;
  const auto number = static_cast<int64_t>(node->sequence_nr());
  const auto run = suspended_nodes.upper_bound(number);
  return run == suspended_nodes.end() || !run->second.contains(number);
}

}  // namespace

BatchScope::BatchScope(PartitionPtr partition) {
  const std::scoped_lock lock(scope_mutex);
  suspensions.push_back(next_node());
  outer_ = std::exchange(scope_partition, std::move(partition));
  outer_thread_ = std::exchange(scope_thread, std::this_thread::get_id());
}

BatchScope::~BatchScope() {
  const std::scoped_lock lock(scope_mutex);
  const Range nodes{suspensions.back(), next_node()};
  if (outer_ && !scope_partition && !is_in_backward() && !nodes.empty())
    suspended_nodes[nodes.end] = nodes;
  if (suspended_nodes.size() > kMostSuspensions) suspended_nodes.erase(suspended_nodes.begin());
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
