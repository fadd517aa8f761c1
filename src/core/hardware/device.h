#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace abreast::engine {

// What one worker computes on: a GPU, or a set of CPU cores.
struct Device {
  int gpu = -1;            // CUDA's index, or -1 for a CPU device
  std::vector<int> cores;  // where the worker is pinned, by the kernel's numbers

  bool is_gpu() const { return gpu >= 0; }
  std::string name() const;
  bool operator==(const Device&) const = default;
};

// "gpu:1" (also "cuda:1", "GPU:1" and "/device:GPU:1"), "cpu:0" or "cpu:0-3".
Device parse_device(std::string_view text);
std::vector<Device> parse_devices(std::string_view list);

// The kernel's list format, "0-3,8". Parsing returns nothing for any other text.
std::vector<int> parse_cores(std::string_view list);
std::string format_cores(const std::vector<int>& cores);

}  // namespace abreast::engine
