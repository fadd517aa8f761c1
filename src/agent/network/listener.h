#pragma once

#include <functional>
#include <list>
#include <vector>

#include "agent/cluster/launchers.h"
#include "agent/network/handshake.h"
#include "base/clock.h"

namespace abreast::engine {

// A task's port. Anything may connect to it, and only this job's tasks get further. Rank 0 has the
// coordinator's port, and the others have any, in case they become the chief.
class Listener {
 public:
  struct Arrival {
    Hello hello;
    FrameStream stream;
  };

  struct Refusal {
    std::optional<int> rank;  // if it had the secret
    std::string message;
    bool is_near_miss = false;  // it looks like this job's own task, wrongly set up
  };

  struct Admissions {
    std::vector<Arrival> arrivals;
    std::vector<Refusal> refusals;
  };

  // Decides on a task of this job. It is given the endpoint at which that one listens.
  using Judge = std::function<Admission(const Hello&, const Endpoint&)>;

  // Throws if it cannot listen.
  Listener(const Cluster& cluster, Credentials credentials);

  int port() const;
  void add_interests(std::vector<pollfd>& interests) const;
  Admissions update(Seconds now, const Judge& judge);

 private:
  struct Connection {
    FrameStream stream;
    const TlsSession* tls;
    std::string address;
    Seconds since;
  };

  void accept_connections(Seconds now);
  void admit(Hello hello, Connection& connection, const Judge& judge, Admissions& admissions) const;

  const Cluster& cluster_;
  Credentials credentials_;
  Descriptor listener_;
  std::list<Connection> connections_;
};

}  // namespace abreast::engine
