#pragma once

// TLS 1.3 between supervisors. Each end proves that it has the job's secret, as a pre-shared key,
// so there are no certificates. A fresh key exchange keeps recorded traffic safe from anyone who
// learns the secret later.

#include <memory>
#include <string>

#include "base/frames.h"

struct ssl_st;

namespace abreast::engine {

// That many random bytes, in hexadecimal.
std::string random_text(int bytes);

// Deriving a key is slow on purpose, to hinder the guessing of a weak secret.
std::string derive_key(const std::string& secret, const std::string& purpose);

struct SharedKey {
  std::string identity;  // which anyone on the way can read
  std::string key;       // from derive_key()
};

class TlsSession final : public Cipher {
 public:
  enum class Role { client, server };

  TlsSession(Role role, SharedKey key);

  void write(std::string_view plain) override;
  bool read(std::string_view received, std::string& plain) override;
  std::string take_output() override;

  // After a failure, whether the two ends had the same identity and different keys.
  bool has_wrong_key() const { return has_wrong_key_; }

 private:
  void flush();

  SharedKey key_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::string unwritten_;  // until the other end has proved itself
  bool has_known_identity_ = false;
  bool has_wrong_key_ = false;
};

}  // namespace abreast::engine
