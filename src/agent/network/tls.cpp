#include "agent/network/tls.h"

#include <openssl/err.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>

#include <array>

#include "base/error.h"

namespace abreast::engine {
namespace {

const unsigned char* bytes_of(const std::string& text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

void check_ssl(bool has_succeeded, const char* what) {
  if (!has_succeeded)
    throw internal_error("{} failed: {}", what, ERR_error_string(ERR_get_error(), nullptr));
}

SSL* make_connection() {
  static SSL_CTX* const context = [] {
    SSL_CTX* made = SSL_CTX_new(TLS_method());
    check_ssl(made != nullptr && SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) == 1 &&
                  SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") == 1,
              "setting up TLS");
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    return made;
  }();
  SSL* ssl = SSL_new(context);
  check_ssl(ssl != nullptr, "SSL_new");
  SSL_set_bio(ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  return ssl;
}

// OpenSSL takes a pre-shared key in the form of a session to resume.
SSL_SESSION* session_with(SSL* ssl, const std::string& key) {
  constexpr std::array<unsigned char, 2> kAes128GcmSha256{0x13, 0x01};
  SSL_SESSION* session = SSL_SESSION_new();
  SSL_SESSION_set1_master_key(session, bytes_of(key), key.size());
  SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, kAes128GcmSha256.data()));
  SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION);
  return session;
}

TlsSession& owner_of(const SSL* ssl) {
  return *static_cast<TlsSession*>(SSL_get_app_data(ssl));
}

}  // namespace

std::string random_text(int bytes) {
  std::vector<unsigned char> drawn(bytes);
  check_ssl(RAND_bytes(drawn.data(), bytes) == 1, "RAND_bytes");
  return fmt::format("{:02x}", fmt::join(drawn, ""));
}

std::string derive_key(const std::string& secret, const std::string& purpose) {
  constexpr int kRounds = 20'000;
  std::array<unsigned char, 16> key{};
  check_ssl(
      PKCS5_PBKDF2_HMAC(secret.data(), std::ssize(secret), bytes_of(purpose), std::ssize(purpose),
                        kRounds, EVP_sha256(), key.size(), key.data()) == 1,
      "PBKDF2");
  return fmt::format("{:02x}", fmt::join(key, ""));
}

TlsSession::TlsSession(Role role, SharedKey key)
    : key_(std::move(key)), ssl_(make_connection(), SSL_free) {
  SSL_set_app_data(ssl_.get(), this);
  SSL_set_psk_use_session_callback(
      ssl_.get(), [](SSL* ssl, const EVP_MD*, const unsigned char** identity, size_t* size,
                     SSL_SESSION** session) {
        const SharedKey& ours = owner_of(ssl).key_;
        *identity = bytes_of(ours.identity);
        *size = ours.identity.size();
        *session = session_with(ssl, ours.key);
        return 1;
      });
  SSL_set_psk_find_session_callback(
      ssl_.get(), [](SSL* ssl, const unsigned char* identity, size_t size, SSL_SESSION** session) {
        TlsSession& self = owner_of(ssl);
        self.has_known_identity_ =
            std::string_view(reinterpret_cast<const char*>(identity), size) == self.key_.identity;
        *session = self.has_known_identity_ ? session_with(ssl, self.key_.key) : nullptr;
        return 1;
      });
  // Versions of OpenSSL differ in which of these two alerts they send for a key that does not fit.
  SSL_set_info_callback(ssl_.get(), [](const SSL* ssl, int event, int value) {
    const int alert = (event & SSL_CB_ALERT) != 0 ? value & 0xff : -1;
    TlsSession& self = owner_of(ssl);
    self.has_wrong_key_ |= (alert == SSL_AD_DECRYPT_ERROR || alert == SSL_AD_ILLEGAL_PARAMETER) &&
                           (SSL_is_server(ssl) == 0 || self.has_known_identity_);
  });
  // Only the key can complete a handshake: a server has no certificate, and a client trusts none.
  if (role == Role::client) {
    SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
    SSL_set_connect_state(ssl_.get());
  } else {
    SSL_set_accept_state(ssl_.get());
  }
  SSL_do_handshake(ssl_.get());
}

void TlsSession::flush() {
  if (unwritten_.empty() || SSL_is_init_finished(ssl_.get()) == 0) return;
  size_t written = 0;
  SSL_write_ex(ssl_.get(), unwritten_.data(), unwritten_.size(), &written);
  unwritten_.clear();  // memory takes all of it, unless the connection has failed
}

void TlsSession::write(std::string_view plain) {
  unwritten_ += plain;
  flush();
}

bool TlsSession::read(std::string_view received, std::string& plain) {
  ERR_clear_error();
  BIO_write(SSL_get_rbio(ssl_.get()), received.data(), std::ssize(received));
  std::array<char, 1 << 14> record;  // NOLINT(*-member-init)
  for (size_t size = 0; SSL_read_ex(ssl_.get(), record.data(), record.size(), &size) == 1;)
    plain.append(record.data(), size);
  const bool is_sound = SSL_get_error(ssl_.get(), 0) == SSL_ERROR_WANT_READ;
  ERR_clear_error();  // Python's own use of OpenSSL must not find our errors
  if (is_sound) flush();
  return is_sound;
}

std::string TlsSession::take_output() {
  BIO* output = SSL_get_wbio(ssl_.get());
  std::string bytes(BIO_ctrl_pending(output), '\0');
  if (!bytes.empty()) BIO_read(output, bytes.data(), std::ssize(bytes));
  return bytes;
}

}  // namespace abreast::engine
