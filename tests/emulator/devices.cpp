// Cards, contexts and kernels.

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "ledger.h"
#include "runtime.h"

namespace emulator {
namespace {

// CUDA 13 has dropped the cards before this one.
constexpr int kLeastCapability = 75;

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local int dry_runs = 0;

// Read as the process begins, since a worker clears it.
const bool is_worker = std::getenv("ABREAST_WORKER") != nullptr;

struct Contexts {
  std::mutex mutex;
  std::set<int> cards;
  pid_t process = getpid();
};

Contexts& contexts() {
  static auto* const all = new Contexts;
  return *all;
}

bool exists(int device) {
  return device >= 0 && device < std::ssize(visible_cards());
}

// Not before, because a process that only lists the cards would spend its time in vain.
void load_operators() {
  static std::once_flag once;
  std::call_once(once, [] {
    Dl_info own{};
    dladdr(reinterpret_cast<void*>(&load_operators), &own);
    const auto library = std::filesystem::path(own.dli_fname).replace_filename("liboperators.so");
    if (dlopen(library.c_str(), RTLD_NOW) != nullptr) return;
    report_violation(dlerror());
    std::abort();
  });
}

cudaDeviceProp properties_of(int card) {
  const Card& model = machine().cards.at(card);
  cudaDeviceProp properties{};
  model.name.copy(properties.name, sizeof properties.name - 1);
  properties.totalGlobalMem = model.memory_bytes;
  properties.major = model.capability / 10;
  properties.minor = model.capability % 10;
  properties.uuid.bytes[0] = static_cast<char>(card + 1);
  properties.pciBusID = std::stoi(pci_address_of(card).substr(5), nullptr, 16);
  // Only the shapes of launches follow from the rest.
  properties.multiProcessorCount = 108;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = properties.maxThreadsDim[0] = properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = properties.maxGridSize[2] = 65535;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxBlocksPerMultiProcessor = 32;
  properties.regsPerBlock = properties.regsPerMultiprocessor = 65536;
  properties.sharedMemPerBlock = 48 << 10;
  properties.sharedMemPerBlockOptin = properties.sharedMemPerMultiprocessor = 160 << 10;
  properties.l2CacheSize = 40 << 20;
  return properties;
}

}  // namespace

DryRun::DryRun() {
  ++dry_runs;
}

DryRun::~DryRun() {
  --dry_runs;
}

bool DryRun::is_on() {
  return dry_runs > 0;
}

cudaError_t noted(cudaError_t status) {
  if (status != cudaSuccess) last_error = status;
  return status;
}

int current_card() {
  return visible_cards().at(current_device);
}

const Card& current_model() {
  return machine().cards[current_card()];
}

cudaError_t use_card() {
  if (visible_cards().empty()) return noted(cudaErrorNoDevice);
  Contexts& open = contexts();
  if (open.process != getpid()) return noted(cudaErrorInitializationError);  // after a fork
  load_operators();
  const std::scoped_lock lock(open.mutex);
  if (open.cards.contains(current_card())) return cudaSuccess;
  if (is_worker && !open.cards.empty()) {
    report_violation(fmt::format("wrong card: the worker of card {} has used card {}",
                                 *open.cards.begin(), current_card()));
  }
  if (!take_memory(current_card(), current_model().context_bytes))
    return noted(cudaErrorMemoryAllocation);
  open.cards.insert(current_card());
  return cudaSuccess;
}

cudaError_t launch() {
  if (const cudaError_t status = use_card(); status != cudaSuccess) return status;
  if (current_model().capability < kLeastCapability) return noted(cudaErrorNoKernelImageForDevice);
  // CUDA loads a kernel's code when it is first launched, and a full card has no room for that.
  if (!machine().intruders.empty() && free_bytes(current_card()) < 0)
    return noted(cudaErrorMemoryAllocation);
  if (is_capturing()) return cudaSuccess;
  count(Counter::launches);
  enqueue();
  return cudaSuccess;
}

void launch_kernel() {
  launch();
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
EMULATE(cudaLaunchKernel, launch())
EMULATE(cudaLaunchKernelExC, launch())
EMULATE(__cudaLaunchKernel, launch())
EMULATE(cuLaunchKernel, launch())
EMULATE(__cudaGetKernel, 0)
EMULATE(__cudaPushCallConfiguration, 0)
EMULATE(__cudaPopCallConfiguration, 0)
EMULATE(cudaFuncSetAttribute, 0)
EMULATE(cudaDeviceEnablePeerAccess, 0)
EMULATE(cuInit, 0)
EMULATE(cuCtxSetCurrent, 0)
EMULATE(cuGetExportTable, CUDA_ERROR_NOT_SUPPORTED)  // for which NVRTC asks
EMULATE(cuFuncSetAttribute, 0)
EMULATE_HANDLE(cuDevicePrimaryCtxRetain, use_card())
EMULATE_HANDLE(cuModuleLoadData, 0)
EMULATE_HANDLE(cuModuleGetFunction, 0)

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_cards().size());
  return *count > 0 ? cudaSuccess : noted(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return noted(cudaErrorInvalidDevice);
  current_device = device;
  return use_card();
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!exists(device)) return noted(cudaErrorInvalidDevice);
  *properties = properties_of(visible_cards()[device]);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (!exists(device)) return noted(cudaErrorInvalidDevice);
  const cudaDeviceProp card = properties_of(visible_cards()[device]);
  const std::map<cudaDeviceAttr, int> known{
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrMaxSharedMemoryPerBlock, static_cast<int>(card.sharedMemPerBlock)},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrWarpSize, card.warpSize}};
  *value = known.contains(attribute) ? known.at(attribute) : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* address, int size, int device) {
  std::snprintf(address, size, "%s", pci_address_of(visible_cards().at(device)).c_str());
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = current_model().capability;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// LibTorch looks all of the driver up at once. What is not emulated fails only if it is called.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr)
    *function = reinterpret_cast<void*>(+[] { return CUDA_ERROR_NOT_SUPPORTED; });
  return cudaSuccess;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "that call of the driver is not emulated";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  if (!has_started()) return CUDA_ERROR_NOT_INITIALIZED;
  *count = static_cast<int>(visible_cards().size());
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&contexts());
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  const std::scoped_lock lock(contexts().mutex);
  *flags = 0;
  *is_active = contexts().cards.contains(visible_cards().at(device)) ? 1 : 0;
  return CUDA_SUCCESS;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
