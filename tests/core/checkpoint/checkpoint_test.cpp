#include <cmath>

#include "agent/run/checkpoint_folder.h"
#include "base/digest.h"
#include "core/checkpoint/safetensors.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace abreast::engine::testing {
namespace {

Manifest example(int64_t steps) {
  Manifest manifest;
  manifest.run = {{"--seed", "0"}};
  manifest.position = {steps, steps + 2, {0.1, 1e-320}, 1.5};
  manifest.history.push_back({1, {{"loss", 1.0 / 3}, {"val_loss", -INFINITY}}});
  manifest.epoch_seconds = {2};
  return manifest;
}

TEST(Digest, IsXxh128) {
  EXPECT_EQ(digest(""), "99aa06d3014798d86001c324468d497f");
  const Descriptor file = anonymous_file("long");
  const std::string bytes(9'000'001, 'x');
  write_at(file.get(), 3, bytes, "it");
  EXPECT_EQ(digest_file(file.get(), "it", 3), digest(bytes));
}

TEST(Manifest, KeepsEveryBit) {
  const Manifest read = read_manifest(manifest_text(example(7)), "it");
  EXPECT_EQ(read.position.epoch_totals, example(7).position.epoch_totals);
  EXPECT_EQ(read.history.at(0).scores, example(7).history[0].scores);
  EXPECT_EQ(manifest_text(read), manifest_text(example(7)));
}

TEST(Manifest, NoticesAChangeToAnyByte) {
  const std::string text = manifest_text(example(7));
  for (size_t i = 0; i < text.size(); ++i) {
    std::string damaged = text;
    damaged[i] ^= 1;
    EXPECT_THROW(read_manifest(damaged, "it"), Error) << i;
  }
}

TEST(TensorFile, RefusesATensorThatItLacks) {
  const Descriptor file = anonymous_file("tensors");
  std::vector<float> values{1, 2};
  TensorFile::create(file.get(), "it", {{"a", {3}}, {"b", {2, 2}}}).write({"b", {2, 2}}, 2, values);
  const TensorFile read = TensorFile::open(file.get(), "it");
  read.read({"b", {2, 2}}, 1, values);
  EXPECT_THAT(values, ::testing::ElementsAre(0, 1));
  EXPECT_THAT([&] { read.read({"b", {4}}, 0, values); }, refuses("no tensor b of shape (4,)"));
}

class CheckpointFolderTest : public ::testing::Test {
 protected:
  void save(int64_t steps, bool is_new_run = false) {
    const Descriptor staging_file = folder.begin_staging();
    write_at(staging_file.get(), 0, std::to_string(steps), "it");
    folder.commit(staging_file, example(steps), is_new_run, [] {});
  }

  std::set<std::string> names() const {
    std::set<std::string> all;
    for (const auto& entry : std::filesystem::directory_iterator(root.path() / "c")) {
      all.insert(entry.path().filename());
    }
    return all;
  }

  ScratchFolder root;
  CheckpointFolder folder{root.path() / "c"};
};

TEST_F(CheckpointFolderTest, KeepsTheLastFewOfThisRun) {
  for (const int steps : {1, 2, 9, 10, 11}) save(steps);
  EXPECT_THAT(names(),
              ::testing::ElementsAre("step-000000009", "step-000000010", "step-000000011"));
  save(10);
  EXPECT_THAT(names(), ::testing::ElementsAre("step-000000009", "step-000000010"));
  save(20, /*is_new_run=*/true);
  EXPECT_THAT(names(), ::testing::ElementsAre("step-000000020"));
}

TEST_F(CheckpointFolderTest, PassesOverDamageAndDraftsButNotALaterFormat) {
  for (const int steps : {1, 2, 3}) save(steps);
  folder.begin_staging();
  root.write("c/step-000000003/state.safetensors", "4");
  remove(root.path() / "c/step-000000002/manifest.json");
  const CheckpointFolder::Search found = folder.search([] {});
  EXPECT_EQ(found.newest_sound.value().manifest.position.steps, 1);
  EXPECT_EQ(found.damage.size(), 2);
  root.write("c/step-000000002/manifest.json", R"({"format": 2})");
  EXPECT_THAT([&] { folder.search([] {}); }, refuses("it has format 2"));
}

}  // namespace
}  // namespace abreast::engine::testing
