#include "worker/ticket.h"

#include <cstdlib>

#include "base/error.h"
#include "base/text.h"

namespace abreast {

std::string Ticket::text() const {
  return fmt::format("{},{},{},{},{}", id, job, line, journal, shared);
}

std::optional<Ticket> Ticket::from_environment() {
  const char* text = std::getenv(kVariable);
  std::vector<int> numbers;
  for (const std::string& piece : split(text != nullptr ? text : "", ',')) {
    if (const auto number = parse_number<int>(piece)) numbers.push_back(*number);
  }
  if (numbers.size() != 5) return std::nullopt;
  return Ticket{numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]};
}

}  // namespace abreast
