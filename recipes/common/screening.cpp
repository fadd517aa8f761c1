#include "common/screening.h"

#include <fmt/ranges.h>
#include <zlib.h>

namespace recipes {

void Screening::run(const std::string& source, int64_t count,
                    const std::function<void(int64_t)>& examine) const {
  std::vector<std::string> faults(count);
  in_parallel(count, [&](int64_t i) {
    try {
      examine(i);
    } catch (const BadInput& fault) {
      faults[i] = fault.what();
    }
  });
  std::erase(faults, "");
  if (is_strict && !faults.empty()) {
    throw BadInput(fmt::format("{} of the {} samples of {} cannot be used:\n  {}", faults.size(),
                               count, source, fmt::join(faults, "\n  ")),
                   "mend them, or do without --strict to leave them out");
  }
  for (const std::string& fault : faults) fmt::print(stderr, "left out: {}\n", fault);
  if (std::ssize(faults) == count) throw bad_input("{} has no sample that can be used", source);
  if (!faults.empty())
    fmt::print(stderr, "{}: using {} of {} samples\n", source, count - faults.size(), count);
}

std::string fingerprint(nlohmann::json samples) {
  for (nlohmann::json& sample : samples) sample.erase("path");
  const std::vector<uint8_t> bytes = nlohmann::json::to_cbor(samples);
  return fmt::format("{} samples, checksum {:08x}", samples.size(),
                     crc32_z(0, bytes.data(), bytes.size()));
}

}  // namespace recipes
