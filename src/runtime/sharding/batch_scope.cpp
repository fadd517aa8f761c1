#include "runtime/sharding/batch_scope.h"

#include <c10/core/GradMode.h>

#include <mutex>

namespace abreast::engine::sharding {
namespace {

std::mutex scope_mutex;
PartitionPtr scope_partition;
std::thread::id scope_thread;

}  // namespace

BatchScope::BatchScope(PartitionPtr partition) {
  const std::scoped_lock lock(scope_mutex);
  outer_ = std::exchange(scope_partition, std::move(partition));
  outer_thread_ = std::exchange(scope_thread, std::this_thread::get_id());
}

BatchScope::~BatchScope() {
  const std::scoped_lock lock(scope_mutex);
  scope_partition = std::move(outer_);
  scope_thread = outer_thread_;
}

PartitionPtr BatchScope::current() {
  const std::scoped_lock lock(scope_mutex);
  return scope_thread == std::this_thread::get_id() || is_in_backward() ? scope_partition : nullptr;
}

PartitionPtr BatchScope::for_plain_inputs() {
  PartitionPtr batch = c10::GradMode::is_enabled() ? current() : nullptr;
  return batch && batch->size() > 1 && batch->mesh().divides_new_tensors ? batch : nullptr;
}

}  // namespace abreast::engine::sharding
