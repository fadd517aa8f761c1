#include "apps/doctor/nvml.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <array>

namespace abreast::engine::doctor {
namespace {

// NVML's own declarations come only with the CUDA toolkit. These are its oldest, which it keeps.
struct Memory {
  uint64_t total, free, used;  // NOLINT(readability-isolate-declaration)
};
struct ProcessInfo {
  unsigned process;
  uint64_t bytes;
};

class Nvml {
 public:
  static constexpr int kAbsent = 13;  // its own code for a function that it lacks

  bool is_loaded() const { return library_ != nullptr; }

  template <typename... Arguments>
  int call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    return function == nullptr ? kAbsent : function(arguments...);
  }

  template <typename... Arguments>
  std::string text(const char* name, Arguments... arguments) const {
    std::array<char, 256> letters{};
    return call(name, arguments..., letters.data(), unsigned{letters.size() - 1}) == 0
               ? letters.data()
               : "unknown";
  }

  std::string explain(int status) const {
    const auto function =
        reinterpret_cast<const char* (*)(int)>(dlsym(library_, "nvmlErrorString"));
    return function == nullptr ? fmt::format("NVML's error {}", status) : function(status);
  }

 private:
  void* library_ = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
};

Card read_card(const Nvml& nvml, unsigned index) {
  void* handle = nullptr;
  if (nvml.call("nvmlDeviceGetHandleByIndex_v2", index, &handle) != 0)
    return {"unknown", "unknown", "unknown"};
  Card card{nvml.text("nvmlDeviceGetName", handle), nvml.text("nvmlDeviceGetUUID", handle),
            "unknown"};
  int major = 0;
  int minor = 0;
  if (nvml.call("nvmlDeviceGetCudaComputeCapability", handle, &major, &minor) == 0)
    card.capability = fmt::format("{}.{}", major, minor);
  if (Memory memory{}; nvml.call("nvmlDeviceGetMemoryInfo", handle, &memory) == 0)
    card.memory_bytes = memory.total;
  std::array<ProcessInfo, 256> processes{};
  unsigned count = processes.size();
  if (nvml.call("nvmlDeviceGetComputeRunningProcesses", handle, &count, processes.data()) != 0)
    return card;
  card.users.emplace();
  for (unsigned i = 0; i < count; ++i)
    card.users->emplace_back(processes.at(i).process,
                             std::max<int64_t>(0, static_cast<int64_t>(processes[i].bytes)));
  return card;
}

}  // namespace

Driver ask_driver() {
  const Nvml nvml;
  if (!nvml.is_loaded()) return {.problem = "libnvidia-ml.so.1 is not there"};
  unsigned count = 0;
  int status = nvml.call("nvmlInit_v2");
  if (status == 0) status = nvml.call("nvmlDeviceGetCount_v2", &count);
  if (status != 0) return {.problem = nvml.explain(status)};
  Driver driver{.version = nvml.text("nvmlSystemGetDriverVersion")};
  for (unsigned index = 0; index < count; ++index) driver.cards.push_back(read_card(nvml, index));
  nvml.call("nvmlShutdown");
  return driver;
}

}  // namespace abreast::engine::doctor
