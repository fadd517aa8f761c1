#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace abreast::engine::doctor {

struct Card {
  std::string name;
  std::string uuid;
  std::string capability;
  std::optional<int64_t> memory_bytes;
  std::optional<std::vector<std::pair<unsigned, int64_t>>>
      users;  // processes, and the bytes that they hold
};

struct Driver {
  std::string problem;  // if it cannot be used
  std::string version;
  std::vector<Card> cards;
};

// Through NVML, which it loads now. A broken driver may keep it for ever.
Driver ask_driver();

}  // namespace abreast::engine::doctor
