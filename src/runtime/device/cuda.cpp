#include "runtime/device/cuda.h"

#include <ATen/DynamicLibrary.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/jiterator.h>
#include <ATen/ops/ones.h>
#include <c10/core/StreamGuard.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <deque>

#include "base/error.h"
#include "base/text.h"
#include "core/job/worker_env.h"
#include "runtime/device/gpu_errors.h"

namespace abreast::engine {
namespace {

std::string first_line(const c10::Error& error) {
  return split(error.what_without_backtrace(), '\n').front();
}

std::string describe(c10::Device device, const std::string& name) {
  const cudaDeviceProp* card = at::cuda::getDeviceProperties(device.index());
  return fmt::format("{} ({}, compute capability {}.{})", name, card->name, card->major,
                     card->minor);
}

// The driver reads its variables as it starts, and until then it answers no question.
bool has_driver_started() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return false;
  int count = 0;
  return reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"))(&count) == 0;
}

void restore_visible_gpus() {
  constexpr const char* kName = "CUDA_VISIBLE_DEVICES";
  const char* ours = std::getenv(fmt::format("{}{}", WorkerEnv::kSpare, kName).c_str());
  const char* now = std::getenv(kName);
  if (ours == nullptr || (now != nullptr && std::string_view(now) == ours)) return;
  if (has_driver_started()) {
    throw bad_input("the script sets {} and then uses CUDA before it imports abreast", kName)
        .with_hint("import abreast first, so that each worker can have a card of its own");
  }
  setenv(kName, ours, /*replace=*/1);
}

// PyTorch compiles some kernels as it first needs them. The NVRTC of its wheels cannot find this
// library beside itself, so `import torch` loads it ahead, and a worker without Python must too.
void load_nvrtc_builtins() {
  const std::string name =
      fmt::format("libnvrtc-builtins.so.{}.{}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  try {
    const at::DynamicLibrary library(name.c_str(), nullptr, /*leak_handle=*/true);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a system's NVRTC finds its own
  }
}

namespace allocator = c10::cuda::CUDACachingAllocator;

class CudaMemory final : public DeviceMemory {
 public:
  explicit CudaMemory(c10::DeviceIndex index) : index_(index) {}

  int64_t available_bytes() const override {
    const int64_t cached = statistics().reserved_bytes[kAll].current - used_bytes();
    return static_cast<int64_t>(allocator::get()->getMemoryInfo(index_).first) + cached - kSlack;
  }
  // It caps what the allocator keeps too, and empties its cache before it gives up.
  void set_limit(int64_t bytes) override {
    const auto total = static_cast<double>(allocator::get()->getMemoryInfo(index_).second);
    allocator::setMemoryFraction(std::min(1.0, static_cast<double>(bytes + kSlack) / total),
                                 index_);
  }
  int64_t used_bytes() const override { return statistics().allocated_bytes[kAll].current; }
  int64_t peak_bytes() const override { return statistics().allocated_bytes[kAll].peak; }
  void reset_peak() override { allocator::resetPeakStats(index_); }
  void release_cache() override { allocator::emptyCache(); }

 private:
  // The allocator takes memory in segments of 2 and 20 MiB, and a few are always part empty.
  static constexpr int64_t kSlack = int64_t{2 * (2 + 20)} << 20;
  static constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);

  c10::CachingDeviceAllocator::DeviceStats statistics() const {
    return allocator::getDeviceStats(index_);
  }

  c10::DeviceIndex index_;
};

class LibTorchGraph final : public CudaGraph {
 public:
  explicit LibTorchGraph(c10::Device device)
      : stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index())) {}

  // The default stream cannot be captured. Other threads go on uploading and polling meanwhile.
  void capture(const std::function<void()>& work) override {
    const c10::StreamGuard aside(stream_);
    at::cuda::CUDAGraph& part = parts_.emplace_back();
    part.capture_begin(pool_, cudaStreamCaptureModeThreadLocal);
    try {
      work();
    } catch (const std::exception&) {
      part.capture_end();
      throw;
    }
    part.capture_end();
  }

  void replay(size_t part) override { parts_[part].replay(); }

 private:
  c10::Stream stream_;
  c10::MempoolId_t pool_ = at::cuda::graph_pool_handle();
  std::deque<at::cuda::CUDAGraph> parts_;
};

}  // namespace

GpuSurvey survey_gpus() {
  GpuSurvey found;
  try {
    const c10::DeviceIndex count = c10::cuda::device_count_ensure_non_zero();
    for (c10::DeviceIndex index = 0; index < count; ++index) {
      const cudaDeviceProp* card = at::cuda::getDeviceProperties(index);
      found.gpus.push_back(
          {.pci_address = fmt::format("{:04x}:{:02x}:{:02x}.0", card->pciDomainID, card->pciBusID,
                                      card->pciDeviceID),
           .uuid = fmt::format("{:02x}",
                               fmt::join(std::bit_cast<std::array<uint8_t, 16>>(card->uuid), "")),
           .capability = 10 * card->major + card->minor});
    }
  } catch (const c10::Error& error) {
    return {.problem = first_line(error)};
  }
  return found;
}

c10::Device bind_gpu(int index, const std::string& name) {
  restore_visible_gpus();
  load_nvrtc_builtins();
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  const std::string card = describe(device, name);
  try {
    c10::cuda::set_device(device.index(), /*force=*/true);
    // This matrix product makes cuBLAS take its memory before anyone asks how much is free.
    const at::Tensor ones = at::ones({2, 2}, at::TensorOptions(device));
    ones[0].addmm(ones, ones).sum().item();
  } catch (const c10::Error& error) {
    if (gpu_memory_problem(error.what_without_backtrace())) throw;
    throw bad_input("{} cannot be used: {}", card, first_line(error)).with_hint(kGpuRemedy);
  }
  return device;
}

std::unique_ptr<DeviceMemory> make_gpu_memory(c10::Device device) {
  return std::make_unique<CudaMemory>(device.index());
}

void require_bfloat16(c10::Device device, const std::string& name) {
  if (at::cuda::getDeviceProperties(device.index())->major >= 8) return;
  throw bad_input("{} cannot compute in bfloat16, which needs compute capability 8.0",
                  describe(device, name))
      .with_hint("use --precision fp16 or fp32, or leave that card out of --devices");
}

std::unique_ptr<CudaGraph> make_cuda_graph(c10::Device device) {
  return std::make_unique<LibTorchGraph>(device);
}

// The graph takes about the peak again, and so does its check.
bool has_room_for_graph(c10::Device device) {
  constexpr int64_t kWorkspaceBytes = int64_t{128} << 20;  // cuBLAS's, for another stream
  const CudaMemory memory(device.index());
  const auto total = static_cast<double>(allocator::get()->getMemoryInfo(device.index()).second);
  const auto allowed = static_cast<int64_t>(allocator::getMemoryFraction(device.index()) * total);
  return 3 * memory.peak_bytes() + kWorkspaceBytes <=
         std::min(allowed, memory.used_bytes() + memory.available_bytes());
}

void run_without_waiting(const std::function<void()>& work) {
  c10::cuda::WarningState& state = c10::cuda::warning_state();
  const auto restore = c10::make_scope_exit(
      [&state, before = state.get_sync_debug_mode()] { state.set_sync_debug_mode(before); });
  state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
  work();
}

at::Tensor launch_elementwise(const std::string& source, const std::string& name,
                              at::TensorList inputs) {
  return at::cuda::CompileAndLaunchKernel(source, name, /*num_outputs=*/1,
                                          {inputs.begin(), inputs.end()}, {},
                                          /*return_by_ref=*/false)[0];
}

}  // namespace abreast::engine
