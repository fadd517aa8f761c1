#pragma once

// The little that a worker needs to know about GPUs beyond LibTorch's device-neutral interfaces.

#include <c10/core/Device.h>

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

}  // namespace abreast::engine
