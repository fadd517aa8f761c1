#include "runtime/memory/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "support/errors.h"
#include "support/property.h"

namespace abreast::engine::testing {
namespace {

TEST(Arena, BlocksAreAlignedAndNeverOverlap) {
  EXPECT_TRUE(always([] {
    Arena arena;
    std::map<char*, size_t> live;
    for (int64_t moves = pick(1, 200); moves > 0; --moves) {
      if (!live.empty() && pick(0, 2) == 0) {
        arena.free(live.extract(std::next(live.begin(), pick(0, std::ssize(live) - 1))).key());
        continue;
      }
      const size_t size = pick(1, int64_t{1} << pick(1, 28));
      auto* block = static_cast<char*>(arena.allocate(size));
      RC_ASSERT(reinterpret_cast<uintptr_t>(block) % Arena::kAlignment == 0U);
      const auto [it, fresh] = live.emplace(block, size);
      RC_ASSERT(fresh);
      RC_ASSERT((std::next(it) == live.end() || block + size <= std::next(it)->first));
      RC_ASSERT((it == live.begin() || std::prev(it)->first + std::prev(it)->second <= block));
    }
    for (const auto& [block, size] : live) arena.free(block);
    RC_ASSERT(arena.usage().bytes == 0);
  }));
}

TEST(Arena, MergesWhatIsFreedAndUsesItAgain) {
  Arena arena;
  std::array<void*, 3> blocks{};
  for (void*& block : blocks) block = arena.allocate(80 << 20);
  for (const int index : {0, 2, 1}) arena.free(blocks[index]);
  EXPECT_EQ(arena.allocate(250 << 20), blocks[0]);
  EXPECT_EQ(arena.usage().mappings, 1);
  EXPECT_EQ(arena.usage().peak_bytes, 250 << 20);
  arena.free(blocks[0]);
}

TEST(Arena, LetsALargeBlockGrowWhereItWas) {
  Arena arena;
  void* before = arena.allocate(300 << 20);
  arena.free(before);
  void* after = arena.allocate(450 << 20);
  EXPECT_EQ(after, before);
  EXPECT_EQ(arena.usage().mappings, 1);
  arena.free(after);
}

TEST(Arena, KeepsNoMorePagesThanItsLimitHoweverItIsFragmented) {
  Arena arena;
  arena.set_limit(10 << 20);
  const auto touched = [&](size_t bytes) { return std::memset(arena.allocate(bytes), 1, bytes); };
  void* hole = touched(4 << 20);
  const std::array kept{touched(1 << 20), (arena.free(hole), touched(8 << 20))};
  std::vector<unsigned char> pages((13 << 20) / getpagesize());
  ASSERT_EQ(mincore(hole, 13 << 20, pages.data()), 0);
  EXPECT_LE(std::ranges::count(pages, 1) * getpagesize(), 10 << 20);
  EXPECT_THAT([&] { arena.allocate(2 << 20); }, fails_with(Failure::memory, "10 MiB allowed"));
  for (void* block : kept) arena.free(block);
}

TEST(Arena, SaysWhenTheSystemHasNoMore) {
  EXPECT_THAT([] { Arena().allocate(size_t{1} << 60); }, fails_with(Failure::memory, "out of"));
}

}  // namespace
}  // namespace abreast::engine::testing
