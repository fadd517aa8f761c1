#include "runtime/device/transfers.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>
#include <unordered_map>

namespace abreast::engine {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// The allocator keeps a cache for each stream, so all of a device's uploads take the same one.
c10::Stream upload_stream(c10::Device device) {
  static std::unordered_map<c10::Device, c10::Stream> streams;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!streams.contains(device))
    streams.emplace(device,
                    c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
  return streams.at(device);
}

at::Tensor pinned_like(const at::Tensor& tensor) {
  return at::empty_like(tensor, tensor.options().device(at::kCPU).pinned_memory(true));
}

}  // namespace

c10::Event record_event(c10::Device device) {
  c10::Event event(device.type(), c10::EventFlag::BACKEND_DEFAULT);  // the kind with a timestamp
  event.record(current_stream(device));
  return event;
}

at::Tensor Upload::add(const at::Tensor& tensor) {
  const bool is_data = tensor.layout() == at::kStrided && !tensor.is_nested() &&
                       !tensor.requires_grad() && tensor.numel() > 0;
  if (!device_.is_cuda() || !tensor.is_cpu() || !is_data) return tensor.to(device_);
  // This binds the thread to the device too. Pinning memory would otherwise open GPU 0.
  const c10::StreamGuard uploading(upload_stream(device_));
  const at::Tensor pinned = tensor.is_pinned() ? tensor : pinned_like(tensor).copy_(tensor);
  copies_.push_back(pinned.to(device_, pinned.scalar_type(), /*non_blocking=*/true));
  copied_ = record_event(device_);
  return copies_.back();
}

void Upload::receive() {
  if (!copied_) return;
  const c10::Stream stream = current_stream(device_);
  copied_->block(stream);
  // The allocator would otherwise give their memory to a later upload while kernels still read it.
  for (const at::Tensor& copy : std::exchange(copies_, {})) copy.record_stream(stream);
}

at::Tensor upload(const at::Tensor& tensor, c10::Device device) {
  Upload single(device);
  at::Tensor copy = single.add(tensor);
  single.receive();
  return copy;
}

at::Tensor device_constant(double value, const at::TensorOptions& options) {
  constexpr size_t kMostKept = 1024;
  // It is never destroyed, since CUDA may have ended by then. Nor is any entry, since a CUDA graph
  // may read it.
  using Key = std::tuple<double, at::ScalarType, c10::DeviceType, c10::DeviceIndex>;
  static auto* const known = new std::map<Key, at::Tensor>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const Key key{value, options.dtype().toScalarType(), options.device().type(),
                options.device().index()};
  if (const auto found = known->find(key); found != known->end()) return found->second;
  const c10::InferenceMode for_any_use(false);
  at::Tensor constant = at::scalar_tensor(value, options).view({1});
  if (known->size() < kMostKept) known->emplace(key, constant);
  return constant;
}

Download::Download(const at::Tensor& tensor) : host_(tensor) {
  if (tensor.is_cpu()) return;
  host_ = pinned_like(tensor).copy_(tensor, /*non_blocking=*/true);
  copied_ = record_event(tensor.device());
}

const at::Tensor& Download::get() const {
  if (!has_arrived()) copied_->synchronize();
  return host_;
}

}  // namespace abreast::engine
