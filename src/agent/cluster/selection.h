#pragma once

#include <functional>
#include <string>
#include <vector>

#include "agent/cluster/launchers.h"
#include "agent/cluster/node_resources.h"
#include "core/hardware/device.h"
#include "core/hardware/gpu.h"
#include "core/hardware/host.h"

namespace abreast::engine {

struct DeviceRequest {
  std::vector<Device> named;  // empty for every device
  bool gpus_hidden = false;   // the user emptied CUDA_VISIBLE_DEVICES
  bool lists_gpus = false;    // even if none is named
};

struct DeviceSelection {
  std::vector<Device> devices;
  std::vector<Gpu> gpus;  // all that CUDA shows, if it was asked
  std::string warning;
};

// Checks the named devices, or picks the default ones, and gives each GPU its own nearby cores.
// A GPU that is there but unusable is an error. `survey` is slow, and is called only if needed.
DeviceSelection select_devices(const DeviceRequest& request, const Host& host,
                               const std::function<GpuSurvey()>& survey);

// The names by which CUDA_VISIBLE_DEVICES picks each of the `count` GPUs that CUDA shows here.
std::vector<std::string> visible_gpus(const Variables& variables, size_t count);
// Returns that variable for a worker, with its own GPU first. So "cuda" and "cuda:0" in a user's
// code are the worker's card, in every thread and from the first line on. NCCL still sees the
// others.
std::string own_gpu_first(std::vector<std::string> visible, int own);

// All that the chief must know of this task's devices. `memory_limits` are --memory-limit's.
NodeResources node_resources(const DeviceRequest& request, const DeviceSelection& selection,
                             const Host& host, const std::vector<int64_t>& memory_limits,
                             const Variables& variables);

}  // namespace abreast::engine
