#pragma once

// Copies between the host and a GPU that do not make the host wait for the GPU's queue. With a CPU
// as the device they copy nothing.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>

namespace abreast::engine {

// An event recorded now on the device's current stream.
c10::Event record_event(c10::Device device);

// Copies tensors to the device through pinned memory, on a stream that does nothing else. So they
// travel while the device computes. One thread may add them, and another receive them.
class Upload {
 public:
  explicit Upload(c10::Device device) : device_(device) {}

  // The result must be left alone until receive() has been called.
  at::Tensor add(const at::Tensor& tensor);
  // Orders the current stream after the copies.
  void receive();

 private:
  c10::Device device_;
  std::vector<at::Tensor> copies_;
  std::optional<c10::Event> copied_;
};

at::Tensor upload(const at::Tensor& tensor, c10::Device device);

// A vector of one number, which is seldom made twice and must not be changed.
at::Tensor device_constant(double value, const at::TensorOptions& options);

// The values that a tensor will have when the device has come this far.
class Download {
 public:
  explicit Download(const at::Tensor& tensor);

  bool has_arrived() const { return !copied_ || copied_->query(); }
  // Waits only if they have not arrived.
  const at::Tensor& get() const;

 private:
  at::Tensor host_;
  std::optional<c10::Event> copied_;
};

}  // namespace abreast::engine
