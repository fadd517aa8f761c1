#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace abreast::engine {

// CUDA, cuBLAS, cuDNN and NCCL take memory beside LibTorch's allocator. When there is none, their
// errors have no type of their own, and only their text tells. Returns the line that says so.
std::optional<std::string> gpu_memory_problem(std::string_view message);

}  // namespace abreast::engine
