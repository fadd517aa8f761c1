#pragma once

#include <functional>
#include <list>
#include <vector>

#include "agent/cluster/launchers.h"
#include "agent/supervisor/handshake.h"
#include "base/clock.h"
#include "base/frames.h"

namespace abreast::engine {

// The chief's port. Anything may connect to it, and only this job's tasks get further.
class Listener {
 public:
  struct Arrival {
    int rank = 0;
    FrameStream stream;
  };

  struct Refusal {
    int rank = 0;
    std::string message;
    bool is_near_miss = false;  // it looks like this job's own task, wrongly set up
  };

  struct Admissions {
    std::vector<Arrival> arrivals;
    std::vector<Refusal> refusals;
  };

  // Throws if it cannot listen.
  Listener(const Cluster& cluster, Credentials credentials);

  int port() const;
  void add_interests(std::vector<pollfd>& interests) const;
  Admissions update(Seconds now, const std::function<bool(int rank)>& is_present);

 private:
  struct Connection {
    FrameStream stream;
    std::string challenge;
    Seconds since;
  };

  Admission judge(const Hello& hello, bool is_taken) const;

  const Cluster& cluster_;
  Credentials credentials_;
  Descriptor listener_;
  std::list<Connection> connections_;
};

}  // namespace abreast::engine
