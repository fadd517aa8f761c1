#pragma once

// Emulated GPUs, on which PyTorch's real CUDA build runs with no card. docs/emulator.md says what
// that shows, and tools/emulator.py sets one up.
//
// One library is preloaded in place of CUDA's runtime and driver, cuBLAS, part of cuDNN, NCCL and
// NVML. A card's memory is the host's, and a kernel's launch is only counted. A second library,
// operators.cpp, wraps LibTorch's CUDA operators, and has the CPU work out their values. This is
// what the first offers to the second.

#include <functional>
#include <string>

#define EMULATOR_API __attribute__((visibility("default")))

namespace emulator {

// Queues a kernel on the current card, and perhaps waits for it.
EMULATOR_API void launch_kernel();
EMULATOR_API void wait_for_card();

// While this thread captures a CUDA graph, work on a card's memory is recorded and not done.
EMULATOR_API bool is_capturing();
EMULATOR_API void do_or_record(std::function<void()> work);

// Records something that a real card would punish with a crash, a hang or a wrong result. It fails
// the test even if the program carries on by another way.
EMULATOR_API void report_violation(const std::string& message);

// While one exists, nothing that this thread calls writes to a card's memory.
class EMULATOR_API DryRun {
 public:
  DryRun();
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun();

  static bool is_on();
};

}  // namespace emulator
