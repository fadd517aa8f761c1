#pragma once

#include <abreast/command.h>

#include <nlohmann/json.hpp>

namespace recipes {

// File names need not be UTF-8, so a briefing is not JSON's text.
inline std::string serialize(const nlohmann::json& briefing) {
  std::string bytes;
  nlohmann::json::to_cbor(briefing, bytes);
  return bytes;
}

// `Steps` has flags() that point into it, prepare(), and run() if it has work for the devices.
template <typename Handler>
abreast::Command make_command(const char* name, const char* purpose,
                              abreast::Command::Work work = abreast::Command::Work::none) {
  const auto handler = std::make_shared<Handler>();
  abreast::Command command{name, purpose, work, handler->flags(),
                           [handler] { return handler->prepare(); }};
  if constexpr (requires { &Handler::run; }) {
    command.run = [handler](abreast::Trainer& trainer, const std::string& briefing) {
      handler->run(trainer, nlohmann::json::from_cbor(briefing));
    };
  }
  return command;
}

inline void print_json(const nlohmann::ordered_json& document) {
  std::puts(document.dump(2, ' ', false, nlohmann::json::error_handler_t::replace).c_str());
}

}  // namespace recipes
