#include "agent/network/handshake.h"

#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/fields.h"

namespace abreast::engine {
namespace {

constexpr const char* kName = "a handshake";

template <typename Read>
auto if_valid(const std::string& text, const Read& read)
    -> std::optional<std::invoke_result_t<Read, Field>> {
  try {
    const Json json = parse_json(text, kName);
    return read(Field(json, kName));
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

Credentials make_credentials(const std::string& job, const std::string& secret, Facts facts) {
  const std::string identity = "abreast " + digest(job);
  return {{identity, derive_key(secret, identity)}, std::move(facts)};
}

std::string hello_text(const Hello& hello) {
  return to_line({{"rank", hello.rank},
                  {"host", hello.host_name},
                  {"facts", hello.facts},
                  {"port", hello.port},
                  {"established", hello.is_established}});
}

std::optional<Hello> read_hello(const std::string& text) {
  return if_valid(text, [&](const Field& field) {
    Hello hello{.rank = static_cast<int>(field["rank"].integer(0)),
                .host_name = field["host"].text().substr(0, 255),
                .port = static_cast<int>(field["port"].integer(0, 65535)),
                .is_established = field["established"].flag()};
    for (const auto& [name, value] : field["facts"].entries()) hello.facts[name] = value.text();
    return hello;
  });
}

std::string verdict_text(const Admission& verdict) {
  return to_line({{"verdict", static_cast<int>(verdict.kind)},
                  {"reason", verdict.reason},
                  {"chief", verdict.chief ? verdict.chief->text() : ""}});
}

std::optional<Admission> read_verdict(const std::string& text) {
  return if_valid(text, [&](const Field& field) {
    return Admission{static_cast<Admission::Kind>(field["verdict"].integer(0, 2)),
                     field["reason"].text(), parse_endpoint(field["chief"].text())};
  });
}

}  // namespace abreast::engine
