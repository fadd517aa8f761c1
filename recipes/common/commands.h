#pragma once

#include <abreast/command.h>

#include <nlohmann/json.hpp>

namespace recipes {

// Serialises JSON as CBOR. JSON text would not do, because file names need not be valid UTF-8.
inline std::string serialize(const nlohmann::json& briefing) {
  std::string bytes;
  nlohmann::json::to_cbor(briefing, bytes);
  return bytes;
}

// Makes a subcommand from a `Handler` type. The type has flags(), whose targets are its own
// members, and prepare(). If the command uses the devices, it also has run().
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
