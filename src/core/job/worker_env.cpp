#include "core/job/worker_env.h"

#include <cstdlib>

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {

std::string WorkerEnv::text() const {
  return fmt::format("{},{},{},{},{}", id, job, channel, heartbeat, shared);
}

std::optional<WorkerEnv> WorkerEnv::from_environment() {
  const char* text = std::getenv(kVariable);
  std::vector<int> numbers;
  for (const std::string& piece : split(text != nullptr ? text : "", ',')) {
    if (const auto number = parse_number<int>(piece)) numbers.push_back(*number);
  }
  if (numbers.size() != 5) return std::nullopt;
  return WorkerEnv{numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]};
}

}  // namespace abreast::engine
