#include <numeric>
#include <semaphore>

#include "base/prefetcher.h"
#include "core/data/array_file.h"
#include "core/data/csv.h"
#include "core/data/csv_dataset.h"
#include "core/data/npy.h"
#include "core/data/order.h"
#include "support/errors.h"
#include "support/property.h"
#include "support/scratch_folder.h"

namespace abreast::engine::testing {
namespace {

std::vector<int64_t> epoch_of(BatchOrder& order, int64_t epoch) {
  std::vector<int64_t> samples;
  for (int64_t i = 0; i < order.steps_per_epoch(); ++i) {
    const int64_t step = epoch * order.steps_per_epoch() + i;
    std::ranges::copy(order.samples_of(step, {0, order.size_of(step)}), back_inserter(samples));
  }
  return samples;
}

TEST(BatchOrder, SeesEachSampleOnceAnEpoch) {
  EXPECT_TRUE(always([] {
    std::vector<int64_t> all(pick(1, 300));
    std::iota(all.begin(), all.end(), pick(0, 9));
    BatchOrder order({{all.front(), all.back() + 1}}, pick(1, 400), pick(0, 99));
    std::vector<int64_t> seen = epoch_of(order, pick(0, 3));
    std::ranges::sort(seen);
    RC_ASSERT(seen == all);
  }));
}

TEST(BatchOrder, DependsOnTheSeedAndTheEpochAlone) {
  BatchOrder order({{0, 100}}, 7, 1);
  BatchOrder other_batch({{0, 100}}, 32, 1);
  BatchOrder other_seed({{0, 100}}, 7, 2);
  EXPECT_NE(epoch_of(order, 0), epoch_of(order, 1));
  EXPECT_EQ(epoch_of(order, 1), epoch_of(other_batch, 1));
  EXPECT_NE(epoch_of(order, 0), epoch_of(other_seed, 0));
}

TEST(BatchOrder, GroupsByLengthAndStillSeesEachSampleOnce) {
  const auto length = [](int64_t /*epoch*/, int64_t sample) { return sample * 37 % 203; };
  BatchOrder order({{0, 203}}, 8, 1, length);
  for (int64_t step = 0; step < 25; ++step) {
    std::vector<int64_t> lengths = order.samples_of(step, {0, 8});
    for (int64_t& sample : lengths) sample = length(0, sample);
    EXPECT_LE(std::ranges::max(lengths) - std::ranges::min(lengths), 7 + 3);  // 3 are left over
  }
  std::vector<int64_t> seen = epoch_of(order, 0);
  EXPECT_NE(seen, epoch_of(order, 1));
  std::ranges::sort(seen);
  EXPECT_EQ(std::ranges::unique(seen).begin() - seen.begin(), 203);
}

TEST(Prefetcher, WorksAheadAndPassesErrorsOn) {
  std::counting_semaphore<> made(0);
  Prefetcher<int64_t> prefetcher(100, [&](int64_t index) {
    made.release();
    if (index == 2) throw bad_input("item 2 is bad");
    return index;
  });
  made.acquire();
  made.acquire();  // two are made before any is asked for
  EXPECT_EQ(prefetcher.next(), 0);
  EXPECT_EQ(prefetcher.next(), 1);
  EXPECT_THAT([&] { prefetcher.next(); }, refuses("item 2"));
}

TEST(ArrayFile, NoDamageToAHeaderLeadsOutsideTheFile) {
  const ScratchFolder folder;
  const std::string whole = npy_header({3, 2}) + std::string(24, '\0');
  const auto damage = [&] {
    std::string bytes = whole.substr(0, pick(0, 3) == 0 ? pick(0, 152) : 152);
    for (int64_t hits = bytes.empty() ? 0 : pick(0, 3); hits > 0; --hits) {
      bytes[pick(0, std::ssize(bytes) - 1) % 80] = "0189(),:' -<>fiu\0\xff"[pick(0, 17)];
    }
    try {
      const ArraySource source = open_array(folder.write("a.npy", bytes)).source;
      RC_ASSERT(source.offset + element_count(source.shape) * source.type.size ==
                std::ssize(bytes));
    } catch (const Error& error) {
      RC_ASSERT(error.failure() == Failure::input);
    }
  };
  EXPECT_TRUE(always(damage, 500));
}

TEST(Csv, ReadsANumberAsTheCLibraryDoes) {
  const auto agrees = [] {
    std::string cell = pick(0, 1) == 0 ? "" : "-";
    for (int64_t digits = pick(1, 9); digits > 0; --digits)
      cell += static_cast<char>('0' + pick(0, 9));
    cell.insert(cell.size() - pick(0, std::ssize(cell) - 1), ".");
    const float expected = std::strtof(cell.c_str(), nullptr);
    RC_ASSERT(cell_number(cell, '.') == expected);
    RC_ASSERT(!cell_number(cell, ','));
    std::ranges::replace(cell, '.', ',');
    RC_ASSERT(cell_number(cell, ',') == expected);
  };
  EXPECT_TRUE(always(agrees, 2000));
}

TEST(Csv, GivesBackWhateverWasQuoted) {
  const auto round_trip = [] {
    std::vector<std::string> cells(pick(1, 4), "x");
    std::string text;
    for (std::string& cell : cells) {
      for (int64_t length = pick(0, 5); length > 0; --length) cell += "\",;\n\r a"[pick(0, 6)];
      cell += 'y';
      text += text.empty() ? "\"" : ",\"";
      for (const char c : cell) text.append(c == '"' ? 2 : 1, c);
      text += '"';
    }
    CsvRecords records(text, ',');
    RC_ASSERT(records.next() && std::ranges::equal(records.cells(), cells, {}, cell_text));
    RC_ASSERT(!records.next());
  };
  EXPECT_TRUE(always(round_trip, 500));
}

TEST(Sheet, ADamagedCellIsRefusedOrLosesNoRow) {
  const ScratchFolder folder;
  const auto damage = [&] {
    std::string text = "kind,a,b,c\ncat,1.5,2,7\ndog,3,4.25,1\ncat,5,8,2\n";
    text[pick(11, std::ssize(text) - 1)] = "x,;\t .-e\"#"[pick(0, 9)];
    try {
      RC_ASSERT(read_csv_dataset({folder.write("a.csv", text)}, "a.csv", {"first"}, true)
                    .features.samples() == 3);
    } catch (const Error& error) {
      RC_ASSERT(error.failure() == Failure::input);
    }
  };
  EXPECT_TRUE(always(damage, 1000));
}

}  // namespace
}  // namespace abreast::engine::testing
