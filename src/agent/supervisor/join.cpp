#include "agent/supervisor/join.h"

#include <cerrno>

#include "base/background_task.h"
#include "base/error.h"
#include "base/socket.h"
#include "base/text.h"
#include "core/hardware/host.h"

namespace abreast::engine {
namespace {

// This limits the time for one address, so that one which drops packets leaves time for the others.
constexpr Seconds kLongestTry{4};

// Why one try failed. The higher the rank, the further the try got, and the more useful its message
// is.
struct Obstacle {
  int rank = -1;
  std::string text;
};

class JoinAttempt {
 public:
  JoinAttempt(const Cluster& cluster, const Credentials& credentials, Seconds deadline,
              EventLoop& event_loop)
      : cluster_(cluster),
        credentials_(credentials),
        event_loop_(event_loop),
        end_(event_loop.now() + deadline) {}

  bool has_time() { return event_loop_.now() < end_; }
  const std::string& obstacle() const { return obstacle_.text; }

  std::optional<FrameStream> try_every_address() {
    for (const Endpoint& endpoint : cluster_.coordinator) {
      for (const std::string& address : look_up(endpoint.host)) {
        if (std::optional<FrameStream> stream = try_at({address, endpoint.port})) return stream;
      }
    }
    return std::nullopt;
  }

 private:
  void meet(int rank, std::string text) {
    if (rank > obstacle_.rank) obstacle_ = {rank, std::move(text)};
  }

  bool wait_until(pollfd interest, Seconds longest, const std::function<bool()>& is_ready) {
    const Seconds end = std::min(end_, event_loop_.now() + longest);
    while (!is_ready()) {
      if (event_loop_.now() >= end) return false;
      event_loop_.wait({interest});
      event_loop_.throw_if_interrupted();
    }
    return true;
  }

  std::vector<std::string> look_up(const std::string& host) {
    const auto addresses = std::make_shared<std::vector<std::string>>();
    BackgroundTask background([=](const BackgroundTask::Tick&) { *addresses = resolve(host); });
    try {
      if (!wait_until({background.descriptor(), POLLIN}, Seconds(60),
                      [&] { return background.is_done(); })) {
        throw Error(Failure::device, "the name server does not answer for {}", host);
      }
      background.finish();
      return *addresses;
    } catch (const Error& error) {
      meet(0, error.what());
      return {};
    }
  }

  std::optional<FrameStream> try_at(const Endpoint& numeric) {
    Descriptor socket = begin_connecting(numeric);
    int problem = errno;
    if (socket.is_open()) {
      pollfd writable{socket.get(), POLLOUT};
      const bool has_ended =
          wait_until(writable, kLongestTry, [&] { return poll(&writable, 1, 0) > 0; });
      problem = has_ended ? connection_problem(socket) : ETIMEDOUT;
    }
    if (problem != 0) {
      meet(1, fmt::format("{}: {}", numeric.text(), std::generic_category().message(problem)));
      return std::nullopt;
    }
    FrameStream stream(std::move(socket));
    const std::optional<Admission> verdict = shake_hands(stream);
    if (!verdict) {
      meet(2,
           fmt::format("something listens at {}, but does not answer as a chief", numeric.text()));
      return std::nullopt;
    }
    const std::string refusal =
        fmt::format("{} was turned away: {}", cluster_.task_name(cluster_.rank), verdict->reason);
    if (verdict->kind == Admission::Kind::refused) throw bad_input("{}", refusal);
    if (verdict->kind == Admission::Kind::welcome) return stream;
    meet(3, refusal);
    return std::nullopt;
  }

  std::optional<Admission> shake_hands(FrameStream& stream) {
    stream.limit_frames(kMostHandshakeBytes);
    const auto hear = [&] {
      std::optional<std::string> frame;
      wait_until(stream.interest(), kLongestTry, [&] {
        stream.pump();
        frame = stream.next();
        return frame || !stream.is_open();
      });
      return frame.value_or("");
    };
    const std::optional<std::string> challenge = read_challenge(hear());
    if (!challenge) return std::nullopt;
    const Hello hello{cluster_.rank, host_name(), credentials_.job, credentials_.facts,
                      make_nonce()};
    stream.send(hello_text(hello, *challenge, credentials_.token));
    return read_verdict(hear(), hello.nonce, credentials_.token);
  }

  const Cluster& cluster_;
  const Credentials& credentials_;
  EventLoop& event_loop_;
  Seconds end_;
  Obstacle obstacle_;
};

}  // namespace

FrameStream join_chief(const Cluster& cluster, const Credentials& credentials, Seconds deadline,
                       EventLoop& event_loop, Console& console) {
  JoinAttempt joining(cluster, credentials, deadline, event_loop);
  const std::string chief = cluster.coordinator.front().text();
  Seconds next_word = event_loop.now() + Seconds(1);
  while (joining.has_time()) {
    if (std::optional<FrameStream> stream = joining.try_every_address()) return std::move(*stream);
    if (event_loop.now() >= next_word) {
      console.say(fmt::format("waiting for the chief at {}: {}", chief, joining.obstacle()));
      next_word = event_loop.now() + Seconds(15);
    }
    for (const Seconds end = event_loop.now() + Seconds(0.2); event_loop.now() < end;)
      event_loop.wait();
    event_loop.throw_if_interrupted();
  }
  throw Error(Failure::device, "the chief at {} was not reached within {}: {}", chief,
              format_seconds(deadline.count()), joining.obstacle())
      .with_hint("see the chief's own log; if it is only late, raise --wait-for-hosts");
}

}  // namespace abreast::engine
