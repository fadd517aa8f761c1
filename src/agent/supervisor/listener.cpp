#include "agent/supervisor/listener.h"

#include <algorithm>
#include <cerrno>

#include "base/error.h"
#include "base/socket.h"

namespace abreast::engine {
namespace {

// Strangers that connect and say nothing must not use up our descriptors.
constexpr size_t kMostConnections = 256;
constexpr Seconds kLongestHandshake{10};

}  // namespace

Listener::Listener(const Cluster& cluster, Credentials credentials)
    : cluster_(cluster), credentials_(std::move(credentials)) {
  for (Endpoint endpoint : cluster.coordinator) {
    if (!cluster.store_key.empty()) endpoint.port = 0;
    listener_ = listen_at(endpoint);
    if (listener_.is_open()) return;
  }
  throw bad_input("the chief cannot listen on port {}: {}", cluster.coordinator.back().port,
                  errno_text())
      .with_hint(
          "end whatever has the port (`ss -ltnp` shows it), or give every host another with "
          "--coordinator HOST:PORT");
}

int Listener::port() const {
  return own_end(listener_.get()).port;
}

void Listener::add_interests(std::vector<pollfd>& interests) const {
  interests.push_back({.fd = listener_.get(), .events = POLLIN});
  for (const Connection& connection : connections_)
    interests.push_back(connection.stream.interest());
}

Admission Listener::judge(const Hello& hello, bool is_taken) const {
  using Kind = Admission::Kind;
  if (hello.job != credentials_.job)
    return {Kind::not_now, "it and the chief are of different jobs"};
  if (!hello.knows_token) {
    return {Kind::refused, fmt::format("its {} is not the chief's", kTokenVariable)};
  }
  if (hello.facts != credentials_.facts) {
    return {Kind::refused, describe_differences(hello.facts, "on " + cluster_.task_name(hello.rank),
                                                credentials_.facts, "on the chief")};
  }
  if (hello.rank >= cluster_.size) return {Kind::refused, "the job has no such rank"};
  if (is_taken) return {Kind::not_now, "another process has that rank"};
  return {Kind::welcome, ""};
}

Listener::Admissions Listener::update(Seconds now, const std::function<bool(int)>& is_present) {
  for (size_t count = 0; count < kMostConnections / 2; ++count) {
    Descriptor socket = accept_from(listener_);
    if (!socket.is_open()) break;
    if (connections_.size() == kMostConnections) connections_.pop_front();
    Connection& connection =
        connections_.emplace_back(FrameStream(std::move(socket)), make_nonce(), now);
    connection.stream.limit_frames(kMostHandshakeBytes);
    connection.stream.send(challenge_text(connection.challenge));
  }

  Admissions admissions;
  for (Connection& connection : connections_) {
    connection.stream.pump();
    const std::optional<std::string> frame = connection.stream.next();
    if (!frame) continue;
    FrameStream stream = std::exchange(connection.stream, {});
    const std::optional<Hello> hello = read_hello(*frame, connection.challenge, credentials_.token);
    if (!hello) continue;
    const bool is_taken = is_present(hello->rank) ||
                          std::ranges::count(admissions.arrivals, hello->rank, &Arrival::rank) > 0;
    const Admission verdict = judge(*hello, is_taken);
    stream.send(verdict_text(verdict, hello->nonce, credentials_.token));
    if (verdict.kind == Admission::Kind::welcome) {
      admissions.arrivals.push_back({hello->rank, std::move(stream)});
      continue;
    }
    // With another model and other data, it is another job that happens to use our port.
    const std::vector<std::string> names = differing(hello->facts, credentials_.facts);
    const bool is_alien =
        std::ranges::count(names, "the model") > 0 && std::ranges::count(names, "--x") > 0;
    admissions.refusals.push_back(
        {hello->rank,
         fmt::format("{} ({}, at {}) was turned away: {}", cluster_.task_name(hello->rank),
                     hello->host_name, far_end(stream.descriptor()).host, verdict.reason),
         verdict.kind == Admission::Kind::refused && hello->knows_token && !is_alien});
  }
  connections_.remove_if([&](const Connection& connection) {
    return !connection.stream.is_open() || now - connection.since > kLongestHandshake;
  });
  return admissions;
}

}  // namespace abreast::engine
