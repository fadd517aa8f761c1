#pragma once

#include <cstdint>
#include <vector>

#include "runtime/worker/worker.h"

namespace abreast::engine {

struct Hardware {
  std::vector<Device> devices;
  std::vector<std::string> hosts;     // by device
  std::vector<int64_t> memory_bytes;  // by device
  // The device that would replace them all, if the planner may choose one.
  std::optional<Device> all_cores;
  int64_t all_cores_memory_bytes = 0;
};

// All workers call these two, and all get the same answer.
Hardware find_hardware(const Job& job, Worker& worker);
// The bytes that each worker may take now.
std::vector<int64_t> memory_left(const Job& job, Worker& worker);

}  // namespace abreast::engine
