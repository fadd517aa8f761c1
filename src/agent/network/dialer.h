#pragma once

#include <list>
#include <optional>

#include "agent/network/handshake.h"
#include "base/background_task.h"
#include "base/clock.h"

namespace abreast::engine {

// A connection to a chief that has admitted this task.
struct Welcome {
  FrameStream stream;
  Endpoint chief;
};

// Calls all the places where a chief may be, again and again, since it may start later and its name
// may resolve later. Nothing here waits.
class Dialer {
 public:
  explicit Dialer(SharedKey key) : key_(std::move(key)) {}

  void add(const Endpoint& endpoint);
  void add_interests(std::vector<pollfd>& interests) const;
  std::optional<Welcome> update(Seconds now, const Hello& hello);

  // Why one try failed. The further it got, the more useful its message is.
  struct Obstacle {
    enum class Stage { none, name, connection, answer, not_now, refused } stage = Stage::none;
    std::string text;
    std::string hint;
  };
  const Obstacle& obstacle() const { return obstacle_; }

  struct Outcome {
    std::optional<Welcome> welcome;
    std::optional<Endpoint> elsewhere;
    Obstacle obstacle;
  };

 private:
  struct Line {
    Endpoint endpoint;
    Seconds next_try{0};
    std::optional<BackgroundTask> call;
    std::shared_ptr<Outcome> outcome;
  };

  SharedKey key_;
  std::list<Line> lines_;
  Obstacle obstacle_;
};

}  // namespace abreast::engine
