#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/random.h"
#include "base/shape.h"
#include "core/graph/precision.h"

namespace abreast::engine {

class Communicator;
struct Sharing;

using Tensors = std::vector<at::Tensor>;

// The part of one global batch that a worker runs.
struct Step {
  bool training = false;
  RandomKey random;        // depends on the seed and the step's number, never on the worker
  int64_t batch_size = 0;  // over all replicas; to an operation, that of the micro-batch
  Range positions;         // this worker's samples within the batch; may be empty
  int64_t length = 0;      // that the batch's sequences are padded to, if that varies
  double loss_scale = 1;
  std::span<const double> states;  // the objective's sums so far, if any score goes on from those
  std::shared_ptr<const Sharing> sharing;  // for a user's code; null if it has the batch to itself
  // Set while a CUDA graph is captured. It gives a tensor that will hold random.bits(index) of
  // whichever step is replayed.
  std::function<at::Tensor(int64_t index)> replayed_bits;
};

// Some positions of a batch that a worker needs, for one stage and one micro-batch.
struct SliceRequest {
  Range positions;
  bool inputs = false;
  bool labels = false;
};

// Work that has been put off, in its order.
using DeferredWork = std::vector<std::function<void()>>;

// One run of one node, from its forward pass to its backward pass.
struct Call {
  Step step;
  Tensors parameters;
  Tensors gradients;                    // to add to; undefined where a parameter does not learn
  std::vector<bool> wants_gradient;     // for each input
  bool backward_follows = false;        // if not, nothing need be saved
  Communicator* batch_group = nullptr;  // who shares the batch's statistics; null for nobody
  Tensors statistics;    // of the batch; already set if this run recomputes an earlier one
  at::Tensor exchanged;  // the result of this pass's collective, if the caller has made that
  Tensors saved;         // the operation's own, for its backward pass
  Precision precision = Precision::fp32;
  c10::Device device = c10::kCPU;
  // The backward pass may call this with a parameter's place, once its gradient is complete.
  std::function<void(size_t parameter)> after_gradient;
  DeferredWork* deferred = nullptr;  // null unless the weights' gradients are to come later

  // The work must own the tensors that it needs.
  void now_or_deferred(std::function<void()> work) const {
    deferred == nullptr ? work() : deferred->push_back(std::move(work));
  }
};

// What a node computes. Tensors have the batch as their first axis. An operation must
// not change the tensors that it is given, apart from its gradients and its own statistics.
class Operation {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  virtual Tensors forward(Call& call, const Tensors& inputs) const = 0;
  // Adds to the parameters' gradients and returns the inputs'. An undefined gradient stands for
  // zeros; at least one of the outputs' is defined.
  virtual Tensors backward(Call& call, const Tensors& output_gradients) const = 0;

  // Called instead on a replica that has no samples. An operation that communicates must make the
  // same calls here, or its peers would wait for ever.
  virtual void forward_without_samples(Call& /*call*/) const {}
  virtual void backward_without_samples(Call& /*call*/) const {}

  // An operation with one collective in each pass may let its caller merge that with those of its
  // neighbours. The caller gathers the forward messages as rows, and sums the backward ones. A
  // replica with no samples gives no tensors. An undefined message means that there is none.
  virtual at::Tensor forward_message(Call& /*call*/, const Tensors& /*inputs*/) const { return {}; }
  virtual at::Tensor backward_message(Call& /*call*/, const Tensors& /*output_gradients*/) const {
    return {};
  }

  // Whether it computes its weights' gradients through Call::now_or_deferred().
  virtual bool can_defer() const { return false; }

  // Whether it follows a call's precision there. It then runs under autocast, and each tensor that
  // it takes or gives may be in float32 or in half precision.
  virtual bool takes_half(c10::Device /*device*/) const { return false; }

  // Whether it is a user's own code. That sees the whole batch, and its outputs' shapes may follow
  // its inputs' from step to step.
  virtual bool has_open_shapes() const { return false; }
  // A few samples of each input, if it might refuse made-up ones.
  virtual Tensors example_inputs() const { return {}; }

  // Whether, given some columns of each parameter, it makes those columns of its output.
  virtual bool splits_by_columns() const { return false; }
  // Whether it treats each position before the last axis alike, as it does samples.
  virtual bool takes_any_rank() const { return splits_by_columns(); }

  // If its input holds indices, the number that they must be below.
  virtual std::optional<int64_t> index_limit() const { return std::nullopt; }
};

// The operation of a layer that has nothing to do. The layer is still a node, so that it can be
// placed.
class Identity final : public Operation {
 public:
  Tensors forward(Call& /*call*/, const Tensors& inputs) const override { return inputs; }
  Tensors backward(Call& /*call*/, const Tensors& gradients) const override { return gradients; }
  bool takes_half(c10::Device /*device*/) const override { return true; }
};

}  // namespace abreast::engine
