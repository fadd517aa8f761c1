#pragma once

#include <cstdint>
#include <map>
#include <string>

// What a script sets through torch.backends, torch.set_float32_matmul_precision() and
// torch.use_deterministic_algorithms(), on its way to workers that are other processes.
namespace abreast::engine {

// Only those that differ from PyTorch's defaults.
std::map<std::string, int64_t> read_backend_settings();
void apply_backend_settings(const std::map<std::string, int64_t>& settings);

}  // namespace abreast::engine
