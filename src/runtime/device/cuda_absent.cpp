// Takes the place of cuda.cpp in a build without CUDA.

#include "base/error.h"
#include "runtime/device/cuda.h"

namespace abreast::engine {
namespace {

constexpr const char* kProblem = "Abreast was built against a LibTorch without CUDA";

}  // namespace

GpuSurvey survey_gpus() {
  return {.problem = kProblem};
}

c10::Device bind_gpu(int /*index*/, const std::string& /*name*/) {
  throw bad_input("{}", kProblem);
}

std::unique_ptr<DeviceMemory> make_gpu_memory(c10::Device /*device*/) {
  throw bad_input("{}", kProblem);
}

void require_bfloat16(c10::Device /*device*/, const std::string& /*name*/) {
  throw bad_input("{}", kProblem);
}

std::unique_ptr<CudaGraph> make_cuda_graph(c10::Device /*device*/) {
  throw bad_input("{}", kProblem);
}

bool has_room_for_graph(c10::Device /*device*/) {
  return false;
}

void run_without_waiting(const std::function<void()>& work) {
  work();
}

at::Tensor launch_elementwise(const std::string& /*source*/, const std::string& /*name*/,
                              at::TensorList /*inputs*/) {
  throw bad_input("{}", kProblem);
}

}  // namespace abreast::engine
