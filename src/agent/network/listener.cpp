#include "agent/network/listener.h"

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
    if (!cluster.store_key.empty() || cluster.rank != 0) endpoint.port = 0;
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

void Listener::accept_connections(Seconds now) {
  for (size_t count = 0; count < kMostConnections / 2; ++count) {
    Descriptor socket = accept_from(listener_);
    if (!socket.is_open()) break;
    if (connections_.size() == kMostConnections) connections_.pop_front();
    auto tls = std::make_unique<TlsSession>(TlsSession::Role::server, credentials_.key);
    Connection connection{.tls = tls.get(), .address = far_end(socket.get()).host, .since = now};
    connection.stream = FrameStream(std::move(socket), std::move(tls));
    connection.stream.limit_frames(kMostHandshakeBytes);
    connections_.push_back(std::move(connection));
  }
}

void Listener::admit(Hello hello, Connection& connection, const Judge& judge,
                     Admissions& admissions) const {
  using Kind = Admission::Kind;
  const std::string name = cluster_.task_name(hello.rank);
  const auto is_same = [&](const Arrival& other) { return other.hello.rank == hello.rank; };
  Admission verdict{Kind::not_now, "another process has that rank"};
  if (hello.facts != credentials_.facts) {
    verdict = {Kind::refused,
               describe_differences(hello.facts, "on " + name, credentials_.facts, "on the chief")};
  } else if (hello.rank >= cluster_.capacity()) {
    verdict = {Kind::refused, "the job has no such rank"};
  } else if (hello.rank != cluster_.rank && std::ranges::none_of(admissions.arrivals, is_same)) {
    verdict = judge(hello, {connection.address, hello.port});
  }
  FrameStream stream = std::exchange(connection.stream, {});
  stream.send(verdict_text(verdict));
  if (verdict.kind == Kind::welcome) {
    admissions.arrivals.push_back({std::move(hello), std::move(stream)});
    return;
  }
  if (verdict.reason.empty()) return;  // it is only being sent on
  // With another model and other data, it is another job that happens to use our port.
  const std::vector<std::string> names = differing(hello.facts, credentials_.facts);
  const bool is_alien =
      std::ranges::count(names, "the model") > 0 && std::ranges::count(names, "--x") > 0;
  admissions.refusals.push_back({hello.rank,
                                 fmt::format("{} ({}, at {}) was turned away: {}", name,
                                             hello.host_name, connection.address, verdict.reason),
                                 verdict.kind == Kind::refused && !is_alien});
}

Listener::Admissions Listener::update(Seconds now, const Judge& judge) {
  accept_connections(now);
  Admissions admissions;
  for (Connection& connection : connections_) {
    connection.stream.pump();
    if (connection.tls->has_wrong_key()) {
      admissions.refusals.push_back(
          {.message = fmt::format("a process at {} was turned away: its secret is not this job's",
                                  connection.address)});
    }
    const std::optional<std::string> frame = connection.stream.next();
    if (std::optional<Hello> hello = frame ? read_hello(*frame) : std::nullopt)
      admit(std::move(*hello), connection, judge, admissions);
  }
  connections_.remove_if([&](const Connection& connection) {
    return !connection.stream.is_open() || now - connection.since > kLongestHandshake;
  });
  return admissions;
}

}  // namespace abreast::engine
