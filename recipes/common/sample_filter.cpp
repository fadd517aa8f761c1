#include "common/sample_filter.h"

#include <fmt/ranges.h>
#include <zlib.h>

namespace recipes {

void SampleFilter::run(const std::string& source, int64_t count,
                       const std::function<void(int64_t)>& load) const {
  std::vector<std::string> errors(count);
  parallel_for(count, [&](int64_t i) {
    try {
      load(i);
    } catch (const BadInput& fault) {
      errors[i] = fault.what();
    }
  });
  std::erase(errors, "");
  if (is_strict && !errors.empty()) {
    throw BadInput(fmt::format("{} of the {} samples of {} cannot be used:\n  {}", errors.size(),
                               count, source, fmt::join(errors, "\n  ")),
                   "mend them, or do without --strict to leave them out");
  }
  for (const std::string& fault : errors) fmt::print(stderr, "left out: {}\n", fault);
  if (std::ssize(errors) == count) throw bad_input("{} has no sample that can be used", source);
  if (!errors.empty())
    fmt::print(stderr, "{}: using {} of {} samples\n", source, count - errors.size(), count);
}

std::string fingerprint(nlohmann::json samples) {
  for (nlohmann::json& sample : samples) sample.erase("path");
  const std::vector<uint8_t> bytes = nlohmann::json::to_cbor(samples);
  return fmt::format("{} samples, checksum {:08x}", samples.size(),
                     crc32_z(0, bytes.data(), bytes.size()));
}

}  // namespace recipes
