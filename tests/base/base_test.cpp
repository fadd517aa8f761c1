#include <nlohmann/json.hpp>

#include "base/text.h"
#include "base/zip.h"
#include "core/graph/settings.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace abreast::engine::testing {
namespace {

using namespace std::string_literals;

TEST(Text, FormatsForPeople) {
  EXPECT_EQ(format_count(1'002'030), "1,002,030");
  EXPECT_EQ(format_count(1, "step") + format_count(2, "step"), "1 step2 steps");
  EXPECT_EQ(format_bytes(1023) + ", " + format_bytes(3 << 19), "1023 B, 1.5 MiB");
  EXPECT_EQ(format_seconds(0.254) + ", " + format_seconds(200), "0.25 s, 3 min 20 s");
  EXPECT_EQ(format_shape(Shape{kAnySize, 8}) + format_shape(Shape{3}), "(None, 8)(3,)");
}

TEST(Text, ReadsSizes) {
  for (const char* text : {"1.5GiB", "1536 MiB", "1.5g", "1.5Gi"})
    EXPECT_EQ(parse_bytes(text), 3 << 29) << text;
  EXPECT_EQ(parse_bytes("2GB"), 2'000'000'000);
  for (const char* text : {"", "GiB", "0", "-1G", "1,5G", "1GiBs"})
    EXPECT_FALSE(parse_bytes(text)) << text;
}

TEST(Text, DecodesWhatEditorsSave) {
  EXPECT_EQ(decode_text("\xEF\xBB\xBFx"), "x");
  EXPECT_EQ(decode_text("\xFF\xFEx\0\xE9\0"s), "x\xC3\xA9");
  EXPECT_EQ(decode_text("\xFE\xFF\0x"s), "x");
}

TEST(Text, CannotSteerATerminal) {
  EXPECT_EQ(printable("a\x1b[2J\r\n"), "a\\x1b[2J\\x0d\n");
}

TEST(Json, RefusesDeepNesting) {
  EXPECT_THAT([] { parse_json(std::string(100'000, '['), "m.json"); }, refuses("levels deep"));
}

Settings dense(const std::string& options) {
  return Settings::parse(R"({"class_name": "Dense", "config": {"name": "d", )" + options + "}}",
                         "layer");
}

TEST(Settings, RefusesAnOptionThatNobodyRead) {
  Settings settings = dense(R"("units": 3, "unset": null, "lora_rank": 4)");
  settings.skip({"name"});
  EXPECT_EQ(settings.positive("units"), 3);
  EXPECT_THAT([&] { settings.finish(); }, refuses("layer 'd' (Dense): lora_rank=4 is not"));
}

TEST(Settings, NamesAMalformedOption) {
  EXPECT_THAT([] { dense(R"("units": "3")").positive("units"); }, refuses("a whole number"));
  EXPECT_THAT([] { dense(R"("units": 0)").positive("units"); }, refuses("units must be positive"));
  EXPECT_THAT([] { dense(R"("rate": 1)").fraction("rate"); }, refuses("below 1"));
  EXPECT_THAT([] { dense(R"("rate": 1)").positive("units"); }, refuses("lacks the option units"));
}

TEST(AtomicFile, LeavesTheOldFileAloneUntilCommitted) {
  const ScratchFolder folder;
  const Path path = folder.write("file", "old");
  {
    const AtomicFile abandoned(path);
    write_at(abandoned.descriptor(), 0, "half", "file");
  }
  EXPECT_EQ(read_text(path), "old");
  write_file(path, "new");
  EXPECT_EQ(read_text(path), "new");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(Zip, ReadsWhatItWroteAndFindsDamage) {
  const Descriptor file = anonymous_file("zip");
  const ScratchFolder folder;
  const Descriptor first = open_input(folder.write("a", "first"));
  const Descriptor second = open_input(folder.write("b", "second"));
  const std::array<ZipMember, 2> members{{{"a", first.get()}, {"b", second.get()}}};
  write_zip(file.get(), members, "test.zip");
  EXPECT_EQ(Mapping(ZipReader(file.get(), "test.zip").extract("b", 1 << 20).get()).bytes(),
            "second");
  write_at(file.get(), static_cast<int64_t>(Mapping(file.get()).bytes().find("second")), "S",
           "zip");
  EXPECT_THAT([&] { ZipReader(file.get(), "test.zip").extract("b", 1 << 20); },
              refuses("test.zip is damaged"));
}

}  // namespace
}  // namespace abreast::engine::testing
