#pragma once

// How a task joins its chief, once TLS has shown that both have the job's secret. It says who it
// is, and gets a verdict. Both are JSON, so that any two versions can name their difference.

#include <optional>
#include <string>

#include "agent/network/tls.h"
#include "base/endpoint.h"
#include "base/facts.h"

namespace abreast::engine {

inline constexpr size_t kMostHandshakeBytes = 1 << 16;

struct Credentials {
  SharedKey key;
  Facts facts;
};

// `job` tells the job from others of the same user.
Credentials make_credentials(const std::string& job, const std::string& secret, Facts facts);

struct Hello {
  int rank = 0;
  std::string host_name;
  Facts facts;
  int port = 0;                 // at which it listens itself
  bool is_established = false;  // it is a chief with a majority, and only wants to be found
};

struct Admission {
  enum class Kind {
    welcome,
    not_now,  // the place is taken, or the listener is no chief for it
    refused,
  };

  Kind kind = Kind::refused;
  std::string reason;
  std::optional<Endpoint> chief;  // which the listener follows
};

// The readers return nothing for any other bytes.
std::string hello_text(const Hello& hello);
std::optional<Hello> read_hello(const std::string& text);

std::string verdict_text(const Admission& verdict);
std::optional<Admission> read_verdict(const std::string& text);

}  // namespace abreast::engine
