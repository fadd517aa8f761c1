#include "runtime/memory/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/shape.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr int64_t kHugePage = 2 << 20;
// Pages cost nothing until they are touched, so segments can be generous. Each also has room for
// its first block to double: when shares move, that block then grows over pages that it already
// has.
constexpr int64_t kLeastSegment = 256 << 20;

OutOfMemory shortage(size_t wanted, int64_t used, int64_t limit) {
  return OutOfMemory(
      fmt::format("out of memory: {} more was needed, with {} in use{}",
                  format_bytes(static_cast<int64_t>(wanted)), format_bytes(used),
                  limit == INT64_MAX ? "" : " and " + format_bytes(limit) + " allowed"));
}

}  // namespace

Arena::~Arena() {
  release_idle_segments();
}

void* Arena::allocate(size_t bytes) {
  const auto size = static_cast<size_t>(round_up(static_cast<int64_t>(bytes), kAlignment));
  const std::scoped_lock lock(mutex_);
  if (static_cast<int64_t>(size) > limit_ - usage_.bytes)
    throw shortage(size, usage_.bytes, limit_);
  auto fit = free_.lower_bound({size, nullptr});
  if (fit == free_.end()) {
    grow(size);
    fit = free_.lower_bound({size, nullptr});
  }
  const auto [available, address] = free_.extract(fit).value();
  Block& block = blocks_[address];
  const size_t reused = std::min(size, block.touched);
  if (available > size) {
    blocks_[address + size] = {.size = available - size, .touched = block.touched - reused};
    free_.emplace(available - size, address + size);
  }
  block = {.size = size, .is_free = false, .starts_segment = block.starts_segment};
  usage_.bytes += static_cast<int64_t>(size);
  usage_.cached_bytes -= static_cast<int64_t>(reused);
  usage_.peak_bytes = std::max(usage_.peak_bytes, usage_.bytes);
  if (usage_.cached_bytes > limit_ - usage_.bytes) release_free_pages();
  return address;
}

void Arena::free(void* address) {
  const std::scoped_lock lock(mutex_);
  const auto block = blocks_.find(static_cast<char*>(address));
  usage_.bytes -= static_cast<int64_t>(block->second.size);
  usage_.cached_bytes += static_cast<int64_t>(block->second.size);
  block->second.is_free = true;
  block->second.touched = block->second.size;
  free_.emplace(block->second.size, block->first);
  merge_with_next(block);
  if (block != blocks_.begin()) merge_with_next(std::prev(block));
}

void Arena::merge_with_next(Blocks::iterator block) {
  const auto next = std::next(block);
  if (next == blocks_.end() || next->second.starts_segment) return;
  if (!block->second.is_free || !next->second.is_free) return;
  free_.erase({block->second.size, block->first});
  free_.erase({next->second.size, next->first});
  if (next->second.touched > 0) {
    usage_.cached_bytes += static_cast<int64_t>(block->second.size - block->second.touched);
    block->second.touched = block->second.size + next->second.touched;
  }
  block->second.size += next->second.size;
  free_.emplace(block->second.size, block->first);
  blocks_.erase(next);
}

void Arena::grow(size_t bytes) {
  release_idle_segments();  // each was too small
  const int64_t size =
      std::max(kLeastSegment, 2 * round_up(static_cast<int64_t>(bytes), kHugePage));
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) throw shortage(bytes, usage_.bytes, INT64_MAX);
  // This is only advice to the kernel. Under a small limit, the unused part of a huge page would
  // waste too much.
  madvise(address, size, limit_ < 64 * kHugePage ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  blocks_[static_cast<char*>(address)] = {.size = static_cast<size_t>(size),
                                          .starts_segment = true};
  free_.emplace(size, static_cast<char*>(address));
  ++usage_.mappings;
}

void Arena::release_idle_segments() {
  for (auto block = blocks_.begin(); block != blocks_.end();) {
    const auto [address, state] = *block;
    const auto next = std::next(block);
    if (state.is_free && state.starts_segment &&
        (next == blocks_.end() || next->second.starts_segment)) {
      munmap(address, state.size);
      usage_.cached_bytes -= static_cast<int64_t>(state.touched);
      free_.erase({state.size, address});
      blocks_.erase(block);
    }
    block = next;
  }
}

void Arena::release_free_pages() {
  const auto page = static_cast<uintptr_t>(getpagesize());
  for (const auto& [size, address] : free_) {
    if (std::exchange(blocks_[address].touched, 0) == 0) continue;
    const size_t skipped = -reinterpret_cast<uintptr_t>(address) % page;
    if (size > skipped) madvise(address + skipped, (size - skipped) / page * page, MADV_DONTNEED);
  }
  usage_.cached_bytes = 0;
}

void Arena::release_cache() {
  const std::scoped_lock lock(mutex_);
  release_free_pages();
}

void Arena::set_limit(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  limit_ = bytes;
  release_idle_segments();  // so that new ones get the advice that suits it
}

void Arena::reset_peak() {
  const std::scoped_lock lock(mutex_);
  usage_.peak_bytes = usage_.bytes;
}

Arena::Usage Arena::usage() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

}  // namespace abreast::engine
