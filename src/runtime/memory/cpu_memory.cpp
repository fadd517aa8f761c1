#include <c10/core/CPUAllocator.h>

#include "core/hardware/host.h"
#include "runtime/memory/arena.h"
#include "runtime/memory/device_memory.h"

namespace abreast::engine {
namespace {

// LibTorch's deleters are bare functions, and tensors may outlive main(), so this is the one
// global, and it is never destroyed.
Arena& arena() {
  static auto* const instance = new Arena;
  return *instance;
}

void release(void* address) {
  if (address != nullptr) arena().free(address);
}

class ArenaAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override try {
    void* address = bytes == 0 ? nullptr : arena().allocate(bytes);
    return {address, address, release, c10::kCPU};
  } catch (const OutOfMemory&) {
    remember_current_exception();
    throw;
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

class CpuMemory final : public DeviceMemory {
 public:
  int64_t available_bytes() const override { return Host::current().available_memory(); }
  void set_limit(int64_t bytes) override { arena().set_limit(bytes); }
  int64_t used_bytes() const override { return arena().usage().bytes; }
  int64_t peak_bytes() const override { return arena().usage().peak_bytes; }
  void reset_peak() override { arena().reset_peak(); }
  void release_cache() override { arena().release_cache(); }
};

}  // namespace

std::unique_ptr<DeviceMemory> make_cpu_memory() {
  install_cpu_allocator();
  return std::make_unique<CpuMemory>();
}

Arena& install_cpu_allocator() {
  static ArenaAllocator allocator;
  c10::SetCPUAllocator(&allocator, /*priority=*/100);
  return arena();
}

}  // namespace abreast::engine
