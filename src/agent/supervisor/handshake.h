#pragma once

// How a task joins its chief. It is JSON, so that any two versions can name their difference, and
// so that nothing else is parsed before a stranger has shown that it knows the token.
//
//   chief      challenge: a random number
//   follower   hello: who it is, its facts, its own random number, and a proof over all of these
//   chief      verdict, with a proof in return
//
// A proof is a keyed hash, so the token itself is never sent.

#include <optional>
#include <string>

#include "base/facts.h"

namespace abreast::engine {

inline constexpr const char* kTokenVariable = "ABREAST_TOKEN";
inline constexpr size_t kMostHandshakeBytes = 1 << 16;

struct Credentials {
  std::string job;
  std::string token;
  Facts facts;
};

struct Hello {
  int rank = 0;
  std::string host_name;
  std::string job;
  Facts facts;
  std::string nonce;
  bool knows_token = false;  // when read
};

struct Admission {
  enum class Kind {
    welcome,
    not_now,  // the place is taken, or the chief is another job's
    refused,
  };

  Kind kind = Kind::refused;
  std::string reason;
};

std::string make_nonce();

// The readers return nothing for any other bytes.
std::string challenge_text(const std::string& nonce);
std::optional<std::string> read_challenge(const std::string& text);

std::string hello_text(const Hello& hello, const std::string& challenge, const std::string& token);
std::optional<Hello> read_hello(const std::string& text, const std::string& challenge,
                                const std::string& token);

// An admission that lacks the right proof is not accepted.
std::string verdict_text(const Admission& verdict, const std::string& nonce,
                         const std::string& token);
std::optional<Admission> read_verdict(const std::string& text, const std::string& nonce,
                                      const std::string& token);

}  // namespace abreast::engine
