#pragma once

// The little that a worker needs to know about GPUs beyond LibTorch's device-neutral interfaces.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>

#include "core/hardware/gpu.h"
#include "runtime/memory/device_memory.h"

namespace abreast::engine {

GpuSurvey survey_gpus();

// Makes a GPU the calling thread's, and proves that this build can compute on it. It must come
// before any other use of a GPU, which would open a context on CUDA's first. `index` is CUDA's in
// this process, and `name` is the user's.
c10::Device bind_gpu(int index, const std::string& name);

std::unique_ptr<DeviceMemory> make_gpu_memory(c10::Device device);

// Throws for a card that has no arithmetic in that type.
void require_bfloat16(c10::Device device, const std::string& name);

// Kernels that have been recorded once, and are launched again as one.
class CudaGraph {
 public:
  CudaGraph() = default;
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  virtual ~CudaGraph() = default;

  // Records what the work launches as the next part, and runs none of it. The tensors that it makes
  // keep their addresses for as long as the graph lives.
  virtual void capture(const std::function<void()>& work) = 0;
  // The parts share memory, so they must be replayed in their order.
  virtual void replay(size_t part) = 0;
};

std::unique_ptr<CudaGraph> make_cuda_graph(c10::Device device);

// Whether a graph's own memory would leave ample room for steps that run without it.
bool has_room_for_graph(c10::Device device);

// Runs the work, in which an operator that makes the host wait for the GPU throws instead.
void run_without_waiting(const std::function<void()>& work);

// Applies a function of scalars to broadcast tensors in one kernel, which NVRTC compiles once.
// `source` defines it as a template with that name.
at::Tensor launch_elementwise(const std::string& source, const std::string& name,
                              at::TensorList inputs);

}  // namespace abreast::engine
