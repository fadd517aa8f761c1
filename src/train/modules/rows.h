#pragma once

#include "runtime/executor/operation.h"
#include "runtime/sharding/boundary.h"

// What the layers that a worker takes over need to know of their operands.
namespace abreast::engine {

// Dense and with values, with no subclass, mode or transform in between. It may be sharded.
bool is_ordinary(const at::Tensor& tensor);

// Its placement, if it is ordinary and its first axis is divided.
std::optional<sharding::Placement> samples_of(const at::Tensor& tensor);

// The input of a layer that is being trained. If it is plain and has a row for each sample of the
// current batch, it is marked so that the layer's work is divided.
at::Tensor divided(const at::Tensor& input);

// Calls `function` on this rank's rows, or on all of them if there is no placement.
Tensors by_rows_if_any(const std::optional<sharding::Placement>& placement, const Tensors& inputs,
                       const sharding::RowAxes& axes, const sharding::TensorFunction& function,
                       const sharding::RowAxes& result_axes = {0},
                       sharding::Layouts layouts = sharding::Layouts::unknown);

// The same for a user's function, which is declared to treat the samples apart and returns tensors
// with the samples first. What it draws depends on the shares.
Tensors call_per_sample(const sharding::TensorFunction& function, const Tensors& inputs,
                        const sharding::RowAxes& axes);

// Code that runs on a rank's rows draws as many numbers as it has rows. This gives it a stream of
// its own, and afterwards leaves the generators alike on all ranks.
class OwnRandomStream {
 public:
  OwnRandomStream(const sharding::Partition& partition, c10::Device device);
  OwnRandomStream(const OwnRandomStream&) = delete;
  OwnRandomStream& operator=(const OwnRandomStream&) = delete;
  ~OwnRandomStream();

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

// One number from the script's own generator, which is alike on all ranks.
RandomKey draw_key();

}  // namespace abreast::engine
