#include "agent/supervisor/handshake.h"

#include <sodium.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/fields.h"

namespace abreast::engine {
namespace {

constexpr const char* kName = "a handshake";

const unsigned char* bytes_of(const std::string& text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string proof(const std::string& token, const std::string& subject) {
  crypto_auth_hmacsha256_state state{};
  crypto_auth_hmacsha256_init(&state, bytes_of(token), token.size());
  crypto_auth_hmacsha256_update(&state, bytes_of(subject), subject.size());
  std::array<unsigned char, crypto_auth_hmacsha256_BYTES> hash{};
  crypto_auth_hmacsha256_final(&state, hash.data());
  return fmt::format("{:02x}", fmt::join(hash, ""));
}

bool is_proof(const std::string& given, const std::string& token, const std::string& subject) {
  const std::string expected = proof(token, subject);
  return given.size() == expected.size() &&
         sodium_memcmp(given.data(), expected.data(), given.size()) == 0;
}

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

std::string make_nonce() {
  check_system(sodium_init(), "sodium_init");
  std::array<unsigned char, 16> bytes{};
  randombytes_buf(bytes.data(), bytes.size());
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

std::string challenge_text(const std::string& nonce) {
  return to_line({{"abreast_challenge", nonce}});
}

std::optional<std::string> read_challenge(const std::string& text) {
  return if_valid(text, [](const Field& field) { return field["abreast_challenge"].text(); });
}

std::string hello_text(const Hello& hello, const std::string& challenge, const std::string& token) {
  const std::string body = to_line({{"rank", hello.rank},
                                    {"host", hello.host_name},
                                    {"job", hello.job},
                                    {"facts", hello.facts},
                                    {"nonce", hello.nonce}});
  return to_line({{"hello", body}, {"proof", proof(token, "hello " + challenge + body)}});
}

std::optional<Hello> read_hello(const std::string& text, const std::string& challenge,
                                const std::string& token) {
  return if_valid(text, [&](const Field& outer) {
    const std::string body = outer["hello"].text();
    const Json json = parse_json(body, kName);
    const Field field(json, kName);
    Hello hello{.rank = static_cast<int>(field["rank"].integer(1))};
    hello.host_name = field["host"].text().substr(0, 255);
    hello.job = field["job"].text();
    hello.nonce = field["nonce"].text();
    for (const auto& [name, value] : field["facts"].entries()) hello.facts[name] = value.text();
    hello.knows_token = is_proof(outer["proof"].text(), token, "hello " + challenge + body);
    return hello;
  });
}

std::string verdict_text(const Admission& verdict, const std::string& nonce,
                         const std::string& token) {
  const bool is_welcome = verdict.kind == Admission::Kind::welcome;
  return to_line({{"verdict", static_cast<int>(verdict.kind)},
                  {"reason", verdict.reason},
                  {"proof", is_welcome ? proof(token, "welcome " + nonce) : ""}});
}

std::optional<Admission> read_verdict(const std::string& text, const std::string& nonce,
                                      const std::string& token) {
  return if_valid(text, [&](const Field& field) {
    const auto kind = static_cast<Admission::Kind>(field["verdict"].integer(0, 2));
    if (kind == Admission::Kind::welcome &&
        !is_proof(field["proof"].text(), token, "welcome " + nonce)) {
      throw field.error("has the wrong proof");
    }
    return Admission{kind, field["reason"].text()};
  });
}

}  // namespace abreast::engine
