#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "core/plan/plan.h"

namespace abreast::engine {

class Claims;

// Communication that has begun. Its tensors must be left alone until wait() returns. On a GPU
// wait() orders the current stream after it, and does not block the host.
class [[nodiscard]] Work {
 public:
  Work() = default;  // already complete
  explicit Work(std::function<void()> finish) : finish_(std::move(finish)) {}

  bool is_complete() const { return !finish_; }
  void wait() {
    if (finish_) std::exchange(finish_, nullptr)();
  }

 private:
  std::function<void()> finish_;
};

struct Transfer {
  int peer = 0;
  at::Tensor tensor;
};

// A transport failed. The cause is nearly always another worker's death, so a supervisor reports
// this only when it knows of nothing better.
class LinkError : public Error {
 public:
  explicit LinkError(const std::string& message) : Error(Failure::device, "{}", message) {}
};

// The supervisor has ended the attempt, so whatever was waited for will not come.
class Aborted : public Error {
 public:
  Aborted() : Error(Failure::device, "the attempt was aborted") {}
};

// A group of workers. All must make the same collective calls, in the same order, on contiguous
// tensors of the same size and type. There are no time-outs here: deadlines are the supervisor's.
class Communicator {
 public:
  Communicator(int rank, int size) : rank_(rank), size_(size) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Sums bfloat16, float32 or float64 in place. Every rank gets the same bits.
  Work all_reduce(const at::Tensor& tensor);
  // The same, but only part r of size() equal parts is sure to hold the sum on rank r.
  Work reduce_scatter(const at::Tensor& tensor);
  // Fills all[r] with rank r's `mine`, which may be that very part of `all`.
  Work all_gather(const at::Tensor& mine, const at::Tensor& all);
  Work broadcast(const at::Tensor& tensor, int root);
  // Sends and receives that make progress together, so that two ranks can swap without deadlock.
  // Between two ranks they match in order. Not a collective: only the peers take part.
  Work exchange(const std::vector<Transfer>& sends, const std::vector<Transfer>& receives);

  // An aborted collective on a GPU ends with wrong values and no error. So whoever has waited for
  // the device calls this before acting on what has come, and it throws if that may have happened.
  virtual void confirm() {}
  // Whether the device has finished all the work whose wait() has returned. It never blocks.
  virtual bool is_idle() const { return true; }

  // Whether some members are GPUs and others are CPUs.
  virtual bool mixes_devices() const { return false; }
  // Host memory that it holds outside the tensor allocator.
  virtual int64_t buffer_bytes() const { return 0; }
  // It is null unless the members share memory.
  virtual Claims* claims() { return nullptr; }

 private:
  virtual Work start_all_reduce(const at::Tensor& tensor) = 0;
  virtual Work start_reduce_scatter(const at::Tensor& tensor) { return start_all_reduce(tensor); }
  virtual Work start_all_gather(const at::Tensor& mine, const at::Tensor& all) = 0;
  virtual Work start_broadcast(const at::Tensor& tensor, int root) = 0;
  virtual Work start_exchange(const std::vector<Transfer>& sends,
                              const std::vector<Transfer>& receives) = 0;

  int rank_;
  int size_;
};

// Returns the communicator of a group of devices. The first call for a group creates it, so all of
// its members must make that call together.
using Connect = std::function<Communicator&(const Group&)>;

// Every member's numbers, by rank. This waits for the device.
std::vector<std::vector<double>> gather_numbers(Communicator& group, c10::Device device,
                                                const std::vector<double>& mine);
// The same for short texts.
std::vector<std::string> gather_texts(Communicator& group, c10::Device device,
                                      std::string_view mine);

}  // namespace abreast::engine
