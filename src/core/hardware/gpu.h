#pragma once

#include <string>
#include <vector>

namespace abreast::engine {

inline constexpr const char* kGpuRemedy =
    "`make build` installs the PyTorch build that suits these cards and this driver; or choose "
    "other devices with --devices, such as cpu:0,cpu:1";

struct Gpu {
  std::string pci_address;
  std::string uuid;
  int capability = 0;  // 86 for 8.6
};

// What LibTorch sees, by CUDA's index.
struct GpuSurvey {
  std::vector<Gpu> gpus;
  std::string problem;  // why there are none
};

}  // namespace abreast::engine
