#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "base/error.h"

namespace abreast::engine {

class OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const std::string& message) : Error(Failure::memory, "{}", message) {}
};

// Host memory for tensors. A step frees and asks for the same blocks as the last one did, and
// malloc would hand the large ones back to the kernel and fault them in again each time. This keeps
// them: best fit with splitting and merging, over segments of huge pages.
class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Throws OutOfMemory past the limit, or if the system has no more.
  void* allocate(size_t bytes);
  void free(void* address);

  // The limit holds for what it keeps as well as for what it hands out.
  void set_limit(int64_t bytes);
  void reset_peak();
  // Hands the pages of its free blocks back to the system.
  void release_cache();

  struct Usage {
    int64_t bytes = 0;  // handed out now
    int64_t peak_bytes = 0;
    int64_t cached_bytes = 0;  // of free blocks, at most
    int64_t mappings = 0;      // how often it has asked the system
  };
  Usage usage() const;

 private:
  struct Block {
    size_t size = 0;
    bool is_free = true;
    bool starts_segment = false;
    size_t touched = 0;  // of a free block: how far from its start pages may be resident
  };
  using Blocks = std::map<char*, Block>;

  void grow(size_t bytes);
  void release_idle_segments();
  void release_free_pages();
  void merge_with_next(Blocks::iterator block);

  mutable std::mutex mutex_;
  Blocks blocks_;
  std::set<std::pair<size_t, char*>> free_;
  Usage usage_;
  int64_t limit_ = INT64_MAX;
};

}  // namespace abreast::engine
