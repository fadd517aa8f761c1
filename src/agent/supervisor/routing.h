#pragma once

#include <functional>
#include <optional>
#include <set>

#include "agent/cluster/node_resources.h"
#include "agent/supervisor/fault.h"
#include "agent/supervisor/link_history.h"

namespace abreast::engine {

// Takes a job down the list of routes as they fail, and tells the user each time.
class Routing {
 public:
  struct Settings {
    std::optional<Transport> wanted;
    bool forgets = false;
    Path history_folder = LinkHistory::usual_folder();
  };

  Routing(Settings settings, std::function<void(const Event&)> note)
      : settings_(std::move(settings)), note_(std::move(note)) {}

  // For the next attempt: the best that has not failed, or else the last.
  const Route& choose(const Topology& topology, const std::map<int, NodeResources>& nodes);
  const Route& route() const { return routes_.front(); }
  bool has_another() const { return routes_.size() > 1; }
  bool has_worked() const { return worked_.contains(route().name); }

  void begin_test();
  void pass_test(double all_reduce_bytes_per_second);
  // The attempt has ended, and not by the route's fault.
  void clear_attempt();
  void mark_failed(const Fault& fault);

 private:
  // A folder that cannot be written is no reason not to train.
  void remember(const std::function<void(LinkHistory&)>& change);

  Settings settings_;
  std::function<void(const Event&)> note_;
  std::vector<Route> routes_;  // the chosen one, and those below it
  std::optional<LinkHistory> history_;
  bool spans_hosts_ = false;
  bool is_fallback_ = false;
  std::set<std::string> failed_;
  std::set<std::string> worked_;
};

}  // namespace abreast::engine
