#pragma once

#include <cstdint>
#include <memory>

namespace abreast::engine {

class Arena;

// The allocator behind one device's tensors.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  virtual ~DeviceMemory() = default;

  // What the device has free now, for all the workers on it.
  virtual int64_t available_bytes() const = 0;
  // From now on, an allocation past this throws.
  virtual void set_limit(int64_t bytes) = 0;
  virtual int64_t used_bytes() const = 0;
  virtual int64_t peak_bytes() const = 0;
  virtual void reset_peak() = 0;
  // Hands what it has cached back to the system.
  virtual void release_cache() = 0;
};

// From the first call on, every CPU tensor of this process comes from the arena that it returns.
Arena& install_cpu_allocator();
std::unique_ptr<DeviceMemory> make_cpu_memory();

}  // namespace abreast::engine
