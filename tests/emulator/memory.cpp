// The cards' memory, pinned memory, and copies.

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "ledger.h"
#include "runtime.h"

namespace emulator {
namespace {

struct Block {
  size_t bytes = 0;
  std::optional<int> card;  // nothing for pinned memory
};

class Blocks {
 public:
  void add(const void* address, Block block) {
    const std::scoped_lock lock(mutex_);
    blocks_[static_cast<const char*>(address)] = block;
  }

  std::optional<Block> remove(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto entry = blocks_.extract(static_cast<const char*>(address));
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

  std::optional<Block> around(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto* byte = static_cast<const char*>(address);
    auto entry = blocks_.upper_bound(byte);
    if (entry == blocks_.begin()) return std::nullopt;
    --entry;
    return byte < entry->first + entry->second.bytes ? std::optional(entry->second) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<const char*, Block> blocks_;
};

Blocks& blocks() {
  static auto* const all = new Blocks;
  return *all;
}

// Pages cost nothing until they are touched, so a card may be larger than the host's memory.
cudaError_t allocate(void** address, size_t bytes, bool is_on_card) {
  if (const cudaError_t status = use_card(); status != cudaSuccess) return status;
  const Block block{std::max<size_t>(bytes, 1),
                    is_on_card ? std::optional(current_card()) : std::nullopt};
  if (block.card && !take_memory(*block.card, static_cast<int64_t>(block.bytes)))
    return noted(cudaErrorMemoryAllocation);
  *address = mmap(nullptr, block.bytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  blocks().add(*address, block);
  return cudaSuccess;
}

cudaError_t release(void* address) {
  if (const std::optional<Block> block = blocks().remove(address)) {
    if (block->card) return_memory(*block->card, static_cast<int64_t>(block->bytes));
    munmap(address, block->bytes);
  }
  return use_card();
}

cudaError_t copy(void* to, const void* from, size_t bytes) {
  if (const cudaError_t status = use_card(); status != cudaSuccess) return status;
  if (is_capturing()) {
    if (!card_holding(to) || !card_holding(from))
      report_violation("a copy to or from the host was captured in a graph");
    if (!DryRun::is_on()) do_or_record([=] { std::memmove(to, from, bytes); });
    return cudaSuccess;
  }
  count(Counter::copies);
  enqueue();
  if (card_holding(to)) {
    if (!DryRun::is_on()) std::memmove(to, from, bytes);
  } else if (is_pinned(to)) {
    copy_in_background(to, from, bytes);
  } else {
    wait_for_card();  // CUDA cannot write to other host memory on its own
    std::memmove(to, from, bytes);
  }
  return cudaSuccess;
}

}  // namespace

std::optional<int> card_holding(const void* address) {
  return blocks().around(address).value_or(Block()).card;
}

bool is_pinned(const void* address) {
  const std::optional<Block> block = blocks().around(address);
  return block && !block->card;
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate(address, bytes, /*is_on_card=*/true);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return allocate(address, bytes, /*is_on_card=*/false);
}

cudaError_t cudaFree(void* address) {
  return release(address);
}

cudaError_t cudaFreeHost(void* address) {
  return release(address);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (const cudaError_t status = use_card(); status != cudaSuccess) return status;
  *total = current_model().memory_bytes;
  *free = std::max<int64_t>(0, free_bytes(current_card()));
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (is_pinned(address)) attributes->type = cudaMemoryTypeHost;
  if (const std::optional<int> card = card_holding(address)) {
    const std::vector<int>& visible = visible_cards();
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = static_cast<int>(std::ranges::find(visible, *card) - visible.begin());
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  const cudaError_t status = copy(to, from, bytes);
  return status == cudaSuccess ? cudaDeviceSynchronize() : status;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  return copy(to, from, bytes);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t) {
  return copy(to, from, bytes);
}

cudaError_t cudaMemset(void* address, int value, size_t bytes) {
  if (!DryRun::is_on()) do_or_record([=] { std::memset(address, value, bytes); });
  return launch();
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t) {
  return cudaMemset(address, value, bytes);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
