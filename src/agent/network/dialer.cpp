#include "agent/network/dialer.h"

#include <algorithm>
#include <cerrno>

#include "agent/network/secret.h"
#include "base/error.h"
#include "base/socket.h"

namespace abreast::engine {
namespace {

using Stage = Dialer::Obstacle::Stage;

// This limits the time for one address, so that one which drops packets leaves time for the others.
constexpr std::chrono::milliseconds kLongestTry{4000};

Dialer::Outcome failure(Stage stage, std::string text, std::string hint = "") {
  return {.obstacle = {stage, std::move(text), std::move(hint)}};
}

std::string await_frame(FrameStream& stream) {
  const auto end = std::chrono::steady_clock::now() + kLongestTry;
  while (stream.is_open() && std::chrono::steady_clock::now() < end) {
    pollfd interest = stream.interest();
    poll(&interest, 1, /*timeout=*/100);
    stream.pump();
    if (std::optional<std::string> frame = stream.next()) return std::move(*frame);
  }
  return "";
}

Dialer::Outcome call_address(const Endpoint& numeric, const SharedKey& key, const Hello& hello) {
  Descriptor socket = begin_connecting(numeric);
  int problem = errno;
  if (pollfd writable{socket.get(), POLLOUT}; socket.is_open())
    problem = poll(&writable, 1, kLongestTry.count()) > 0 ? connection_problem(socket) : ETIMEDOUT;
  if (problem != 0) {
    return failure(Stage::connection,
                   fmt::format("{}: {}", numeric.text(), std::generic_category().message(problem)));
  }
  auto session = std::make_unique<TlsSession>(TlsSession::Role::client, key);
  const TlsSession& tls = *session;
  FrameStream stream(std::move(socket), std::move(session));
  stream.limit_frames(kMostHandshakeBytes);
  stream.send(hello_text(hello));
  const std::optional<Admission> verdict = read_verdict(await_frame(stream));
  if (tls.has_wrong_key()) {
    return failure(Stage::refused, "its secret is not the chief's",
                   fmt::format("set {} to the same text on every host", kTokenVariable));
  }
  if (!verdict) {
    return failure(Stage::answer, fmt::format("something listens at {}, but does not answer as a "
                                              "chief of this job",
                                              numeric.text()));
  }
  if (verdict->kind == Admission::Kind::welcome) return {Welcome{std::move(stream), numeric}};
  if (verdict->reason.empty()) return {.elsewhere = verdict->chief};
  return failure(verdict->kind == Admission::Kind::refused ? Stage::refused : Stage::not_now,
                 verdict->reason);
}

Dialer::Outcome call_endpoint(const Endpoint& endpoint, const SharedKey& key,
                              const Hello& hello) try {
  Dialer::Outcome furthest;
  for (const std::string& address : resolve(endpoint.host)) {
    Dialer::Outcome outcome = call_address({address, endpoint.port}, key, hello);
    if (outcome.welcome || outcome.elsewhere) return outcome;
    if (outcome.obstacle.stage > furthest.obstacle.stage) furthest = std::move(outcome);
  }
  return furthest;
} catch (const Error& error) {
  return failure(Stage::name, error.what());
}

}  // namespace

void Dialer::add(const Endpoint& endpoint) {
  if (std::ranges::count(lines_, endpoint, &Line::endpoint) == 0) lines_.push_back({endpoint});
}

void Dialer::add_interests(std::vector<pollfd>& interests) const {
  for (const Line& line : lines_) {
    if (line.call) interests.push_back({.fd = line.call->descriptor(), .events = POLLIN});
  }
}

std::optional<Welcome> Dialer::update(Seconds now, const Hello& hello) {
  for (Line& line : lines_) {
    if (!line.call && now >= line.next_try) {
      line.outcome = std::make_shared<Outcome>();
      line.call.emplace(
          [outcome = line.outcome, endpoint = line.endpoint, key = key_,
           hello](const BackgroundTask::Tick&) { *outcome = call_endpoint(endpoint, key, hello); });
    }
    if (!line.call || !line.call->is_done()) continue;
    std::exchange(line.call, std::nullopt)->finish();
    line.next_try = now + Seconds(hello.is_established ? 1 : 0.2);
    auto& [welcome, elsewhere, obstacle] = *line.outcome;
    if (welcome) return std::move(welcome);
    if (elsewhere) add(*elsewhere);
    if (obstacle.stage > obstacle_.stage) obstacle_ = obstacle;
  }
  return std::nullopt;
}

}  // namespace abreast::engine
