#include "runtime/device/gpu_errors.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace abreast::engine {
namespace {

// LibTorch calls every worker's card GPU 0, and goes on to advice that does not apply here.
std::string shortened(const std::string& line) {
  constexpr std::string_view kCard = "GPU 0 has";
  constexpr std::string_view kEnd = " is free";
  const size_t card = line.find(kCard);
  const size_t end = line.find(kEnd);
  if (card == std::string::npos || end == std::string::npos) return line;
  return line.substr(0, end + kEnd.size()).replace(card, kCard.size(), "The card has");
}

}  // namespace

std::optional<std::string> gpu_memory_problem(std::string_view message) {
  constexpr std::array kSigns{"CUDA out of memory",         // LibTorch's allocator
                              "CUDA error: out of memory",  // a context, or a kernel's code
                              "CUDA driver error: out of memory",
                              "_ALLOC_FAILED",             // cuBLAS, cuFFT, cuSOLVER and cuSPARSE
                              "DEVICE_ALLOCATION_FAILED",  // cuDNN 9
                              "'out of memory'",           // NCCL, quoting CUDA
                              "Failed to CUDA calloc",     // NCCL
                              "Failed to CUDA malloc"};
  for (const std::string& line : split(message, '\n')) {
    const auto has = [&](const char* sign) { return line.find(sign) != std::string::npos; };
    if (std::ranges::any_of(kSigns, has)) return shortened(line);
  }
  return std::nullopt;
}

}  // namespace abreast::engine
